//! A LoRA adapter as PEFT saves it, checked against the model that it changes.

mod config;
mod targets;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;
use sha2::{Digest, Sha256};
pub use targets::AdapterTargets;

use self::config::Config;
use super::{Checkpoint, expand_home, hub};
use crate::json::{read_bytes, read_text};
use crate::{Dtype, Error, Parameter, Result};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";
pub(super) const NO_WEIGHTS: &str =
    "save the adapter with PEFT's `save_pretrained`, as safetensors and not as a pickle";
/// The header's length precedes it, as a 64-bit number.
const LENGTH_BYTES: usize = 8;

pub struct Adapter {
    /// Of both its files, in hexadecimal.
    pub digest: String,
    /// The whole file, so that what was hashed is what is used.
    bytes: Vec<u8>,
    /// By the name of the model's tensor.
    updates: HashMap<String, Update>,
    is_for_converted: bool,
}

struct Update {
    rank: usize,
    scale: f32,
    /// Down and up: the type of each, and where it starts in the file.
    matrices: [(Dtype, usize); 2],
}

/// An update's part for some rows and columns of a parameter: `scale * up * down`, both row-major.
pub struct UpdateSlice {
    pub rank: usize,
    pub scale: f32,
    pub down: (Dtype, Vec<u8>),
    pub up: (Dtype, Vec<u8>),
}

impl Checkpoint {
    /// Finds an adapter in a folder or on the Hub. One that is cached at the commit named needs no network.
    pub async fn fetch_adapter(source: &str, revision: Option<&str>) -> Result<Self> {
        let (path, revision) = (expand_home(source), revision.filter(|revision| !revision.is_empty()));
        if revision.is_some() || (!path.exists() && hub::is_model_name(source)) {
            return hub::fetch_adapter(&hub::Settings::from_environment(), source, revision.unwrap_or("main")).await;
        }
        if path.is_file() {
            return Err(Error::file(&path, format!("is a file; name the folder that holds {CONFIG} and {WEIGHTS}")));
        }
        let folder = path.canonicalize().map_err(|error| Error::unreadable(&path, &error))?;
        Ok(Self { name: folder.to_string_lossy().into_owned(), commit: String::new(), folder, gguf_file: None })
    }

    /// Reads what [`Self::fetch_adapter`] found.
    pub fn adapter(&self, targets: &AdapterTargets) -> Result<Adapter> {
        let (config_path, path) = (self.folder.join(CONFIG), self.folder.join(WEIGHTS));
        let missing = || Error::file(&config_path, "is missing; name a folder that holds a PEFT adapter");
        let text = read_text(&config_path)?.ok_or_else(missing)?;
        let config = Config::parse(&config_path, &text)?;
        let bytes = read_bytes(&path)?.ok_or_else(|| Error::file(&path, format!("is missing; {NO_WEIGHTS}")))?;
        let updates = updates(&path, &bytes, &config, targets)?;
        let digest = Sha256::new_with_prefix(Sha256::digest(&text)).chain_update(&bytes).finalize();
        let digest = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Adapter { digest, bytes, updates, is_for_converted: targets.is_converted })
    }
}

impl Adapter {
    /// The highest among its updates.
    pub fn rank(&self) -> usize {
        self.updates.values().map(|update| update.rank).max().unwrap_or(0)
    }

    /// None if it leaves the parameter alone. The parameter may view its tensor's rows in any order.
    pub fn slice(&self, parameter: &Parameter, rows: Range<usize>, columns: Range<usize>) -> Option<UpdateSlice> {
        let &Update { rank, scale, matrices: [down, up] } = self.updates.get(&parameter.tensor.name)?;
        let gather = |(dtype, start): (Dtype, usize), runs: &mut dyn Iterator<Item = Range<usize>>| {
            let bytes = runs.map(|run| &self.bytes[start + run.start * dtype.bytes()..start + run.end * dtype.bytes()]);
            (dtype, bytes.collect::<Vec<_>>().concat())
        };
        let width = parameter.columns;
        let stored: Vec<_> = match self.is_for_converted {
            true => rows.collect(),
            false => parameter.row_starts().take(rows.end).skip(rows.start).map(|start| start / width).collect(),
        };
        Some(UpdateSlice {
            rank,
            scale,
            down: gather(down, &mut (0..rank).map(|row| row * width + columns.start..row * width + columns.end)),
            up: gather(up, &mut stored.into_iter().map(|row| row * rank..(row + 1) * rank)),
        })
    }
}

fn updates(path: &Path, bytes: &[u8], config: &Config, targets: &AdapterTargets) -> Result<HashMap<String, Update>> {
    let refuse = |problem: String| Error::file(path, problem);
    let (header_bytes, header) = SafeTensors::read_metadata(bytes)
        .map_err(|error| refuse(format!("is not a sound safetensors file ({error}); copy or download it again")))?;
    let tensors: BTreeMap<_, _> = header.tensors().into_iter().collect();
    let mut modules = BTreeMap::<&str, [Option<&TensorInfo>; 2]>::new();
    for (name, &tensor) in &tensors {
        let Some((module, side)) = module_and_side(name) else {
            return Err(refuse(format!(
                "tensor {name:?} is not the lora_A or lora_B of a projection; embeddings, heads and whole modules \
                 cannot be adapted, so merge the adapter into its model"
            )));
        };
        modules.entry(module).or_default()[side] = Some(tensor);
    }
    if modules.is_empty() {
        return Err(refuse("holds no tensors; save the adapter again".into()));
    }

    let mut updates = HashMap::new();
    for (module, pair) in modules {
        let refuse = |problem: String| refuse(format!("module {module:?}: {problem}"));
        let ((name, shape), rank) = (targets.find(module).map_err(refuse)?, config.rank(module));
        let matrix = |side: &str, tensor: Option<&TensorInfo>, expected: [usize; 2]| {
            let tensor = tensor.ok_or_else(|| refuse(format!("it has no {side}; save the adapter again")))?;
            if rank == 0 || tensor.shape != expected {
                return Err(refuse(format!(
                    "{side} has shape {:?}, but the model and the rank in {CONFIG} imply {expected:?}; use the \
                     adapter's own base model",
                    tensor.shape
                )));
            }
            let start = LENGTH_BYTES + header_bytes + tensor.data_offsets.0;
            let values = &bytes[start..LENGTH_BYTES + header_bytes + tensor.data_offsets.1];
            let dtype = finite(tensor.dtype, values).map_err(|problem| refuse(format!("{side} {problem}")))?;
            Ok((dtype, start))
        };
        let matrices = [matrix("lora_A", pair[0], [rank, shape[1]])?, matrix("lora_B", pair[1], [shape[0], rank])?];
        if updates.insert(name, Update { rank, scale: config.scale(module), matrices }).is_some() {
            return Err(refuse("it is also there under another name; save the adapter again".into()));
        }
    }
    Ok(updates)
}

/// The side is 0 for `lora_A`. A state dict that was saved by hand still has the name that PEFT gave the adapter.
fn module_and_side(tensor: &str) -> Option<(&str, usize)> {
    let name = tensor.strip_prefix("base_model.model.").unwrap_or(tensor).strip_suffix(".weight")?;
    let name = name.strip_suffix(".default").unwrap_or(name);
    [".lora_A", ".lora_B"].iter().enumerate().find_map(|(side, ending)| Some((name.strip_suffix(ending)?, side)))
}

fn finite(dtype: safetensors::Dtype, values: &[u8]) -> Result<Dtype, String> {
    // An exponent lies in a value's last two bytes, and is all ones unless the value is finite.
    let (dtype, exponent) = match dtype {
        safetensors::Dtype::BF16 => (Dtype::Bf16, 0x7f80),
        safetensors::Dtype::F16 => (Dtype::F16, 0x7c00),
        safetensors::Dtype::F32 => (Dtype::F32, 0x7f80),
        other => return Err(format!("is {other}; save the adapter in bfloat16, float16 or float32")),
    };
    let halves = dtype.bytes() / 2;
    let mut tops = values.as_chunks::<2>().0.iter().skip(halves - 1).step_by(halves);
    match tops.any(|&top| u16::from_le_bytes(top) & exponent == exponent) {
        true => Err("holds NaN or infinity, as after training that diverged; use an earlier checkpoint".into()),
        false => Ok(dtype),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_follows_the_rows_of_the_model_that_the_adapter_was_trained_on() {
        // Down is 2 x 3 and up 4 x 2, and each value's first byte is its place in the file.
        let update =
            || ("weight".to_owned(), Update { rank: 2, scale: 1.0, matrices: [(Dtype::F16, 0), (Dtype::F16, 12)] });
        let parameter = Parameter::matrix("weight", 4, 3).select([0, 2, 1, 3].into_iter());
        for (is_for_converted, up) in [(false, [10, 11, 8, 9]), (true, [8, 9, 10, 11])] {
            let (bytes, updates) = ((0..14).flat_map(|place| [place, 0]).collect(), [update()].into());
            let adapter = Adapter { digest: String::new(), bytes, updates, is_for_converted };
            let slice = adapter.slice(&parameter, 1..3, 1..3).unwrap();
            let places = |bytes: Vec<u8>| bytes.into_iter().step_by(2).collect::<Vec<_>>();
            assert_eq!([places(slice.down.1), places(slice.up.1)], [[1, 2, 4, 5], up]);
        }
    }
}
