//! How a checkpoint turns a text into one vector, as its sentence-transformers files say.

use serde_json::Value;

use super::{Checkpoint, Lists, weights::is_inside};
use crate::architecture::Unused;
use crate::json::{Document, read_text};
use crate::{Architecture, Error, Result};

pub(super) const MODULES: &str = "modules.json";
const MODES: [(&str, &str, Option<Pooling>); 6] = [
    ("lasttoken", "pooling_mode_lasttoken", Some(Pooling::Last)),
    ("mean", "pooling_mode_mean_tokens", Some(Pooling::Mean)),
    ("cls", "pooling_mode_cls_token", Some(Pooling::First)),
    ("max", "pooling_mode_max_tokens", None),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", None),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
];

/// Whose final hidden states make the vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Last,
    Mean,
    First,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pooler {
    pub pooling: Pooling,
    /// Whether the vector is scaled to length 1.
    pub normalises: bool,
}

struct Module {
    class: String,
    folder: String,
}

impl Checkpoint {
    /// An error means only that the checkpoint gives no embeddings.
    pub fn pooler(&self) -> Result<Pooler> {
        let config = self.config()?;
        for (key, bidirectional) in [("is_causal", false), ("use_bidirectional_attention", true)] {
            if config.fields().get(key).is_some_and(|value| value == bidirectional) {
                return Err(config.fields().refuse(key, "only causal attention is supported"));
            }
        }
        let mut pooler = Pooler { pooling: Pooling::Last, normalises: true };
        if let Some(gguf) = self.gguf(Lists::Skipped)? {
            return Ok(Pooler { pooling: gguf.pooling()?, ..pooler });
        }
        let Some(modules) = self.modules()? else { return Ok(pooler) };
        pooler.normalises = false;
        for module in modules {
            match module.class.as_str() {
                "Transformer" => {}
                "Normalize" => pooler.normalises = true,
                "Pooling" => pooler.pooling = self.pooling(&module)?,
                other => {
                    let problem =
                        format!("has a {other:?} module; only Transformer, Pooling and Normalize are supported");
                    return Err(Error::file(&self.folder.join(MODULES), problem));
                }
            }
        }
        Ok(pooler)
    }

    /// The files that [`Self::pooler`] reads besides [`MODULES`].
    pub(super) fn pooling_files(&self) -> Vec<String> {
        let modules = self.modules().ok().flatten().into_iter().flatten();
        modules.filter(|module| module.class == "Pooling").map(|module| module.config()).collect()
    }

    /// A model that was saved for its embeddings has no head of its own, or none that has been kept in training.
    pub(super) fn drop_unusable_head(&self, architecture: &mut Architecture) -> Result<()> {
        let config = self.config()?;
        let classes = config.fields().list("architectures", "class names", Value::as_str)?.unwrap_or_default();
        let is_bare = |class: &&str| class.ends_with("Model") && !class.contains("For") && !class.contains("LMHead");
        if (classes.iter().any(is_bare) || self.folder.join(MODULES).exists())
            && let Some(head) = architecture.head.weight.take()
        {
            architecture.unused.push(Unused::Starting(head.tensor.name));
            architecture.head.is_missing = true;
        }
        Ok(())
    }

    fn modules(&self) -> Result<Option<Vec<Module>>> {
        let path = self.folder.join(MODULES);
        let Some(text) = read_text(&path)? else { return Ok(None) };
        let module = |entry: Value| {
            let class = entry["type"].as_str()?.rsplit('.').next()?.to_owned();
            let module = Module { class, folder: entry["path"].as_str().unwrap_or_default().to_owned() };
            is_inside(&module.config()).then_some(module)
        };
        let modules = serde_json::from_str::<Vec<Value>>(&text).ok();
        let modules = modules.and_then(|entries| entries.into_iter().map(module).collect::<Option<_>>());
        let problem = "must be a list of objects, each with a `type` and a `path` inside the checkpoint";
        modules.map(Some).ok_or_else(|| Error::file(&path, problem))
    }

    fn pooling(&self, module: &Module) -> Result<Pooling> {
        let path = self.folder.join(module.config());
        let missing = || Error::file(&path, format!("is listed in {MODULES} but missing; copy or download it"));
        let document = Document::read(&path)?.ok_or_else(missing)?;
        let (fields, mut modes) = (document.fields(), Vec::new());
        for (name, flag, pooling) in MODES {
            let is_named = fields.get("pooling_mode").is_some_and(|mode| {
                mode == name || mode.as_array().is_some_and(|modes| modes.iter().any(|mode| mode == name))
            });
            if is_named || fields.flag(flag)? == Some(true) {
                modes.push((name, pooling));
            }
        }
        match modes[..] {
            [(_, Some(pooling))] => Ok(pooling),
            _ => {
                let names: Vec<_> = modes.iter().map(|(name, _)| name).collect();
                Err(Error::file(
                    &path,
                    format!("pools by {names:?}; exactly one of lasttoken, mean and cls is supported"),
                ))
            }
        }
    }
}

impl Module {
    fn config(&self) -> String {
        std::path::Path::new(&self.folder).join(super::CONFIG).to_string_lossy().into_owned()
    }
}
