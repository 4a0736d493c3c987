//! The matrices that a quantiser may have packed, and the ways in which configs pick some of them.

use std::collections::HashSet;

use fancy_regex::Regex;

use crate::Architecture;

/// The tensors of the layers' projections and experts.
pub fn layer_matrices(model: &Architecture) -> Vec<String> {
    let mut names = Vec::new();
    for layer in &model.layers {
        let dense = layer.feed_forward.dense().into_iter().flat_map(|dense| dense.parameters());
        let matrices = layer.mixer.parameters().into_iter().chain(dense).map(|parameter| &parameter.tensor);
        names.extend(matrices.filter(|tensor| tensor.shape.len() == 2).map(|tensor| tensor.name.clone()));
        let experts = layer.experts().into_iter();
        let experts =
            experts.flat_map(|experts| (0..experts.routing.experts).flat_map(|expert| experts.tensors(expert)));
        names.extend(experts.map(|tensor| tensor.name));
    }
    names
}

/// The same for the tower's.
pub fn tower_matrices(model: &Architecture) -> Vec<String> {
    let tensors = model.vision.iter().flat_map(|vision| vision.tower.parameters()).map(|parameter| &parameter.tensor);
    tensors.filter(|tensor| tensor.shape.len() == 2).map(|tensor| tensor.name.clone()).collect()
}

#[derive(Default)]
pub struct Modules {
    names: HashSet<String>,
    patterns: Vec<Regex>,
}

impl Modules {
    /// Each entry is a run of a module's dotted parts, a pattern with `*`, or a regular expression after `re:`.
    ///
    /// An expression that does not compile picks nothing, which costs only the accuracy of a forecast.
    pub fn listed<'a>(model: &Architecture, entries: impl IntoIterator<Item = &'a str>) -> Self {
        let mut modules = Self::default();
        for entry in entries {
            let own = model.own_name(&format!("{entry}."));
            let own = own.trim_end_matches('.');
            let pattern = match entry.strip_prefix("re:") {
                Some(pattern) => format!("^(?:{pattern})"),
                None if entry.contains('*') => format!("^{}$", fancy_regex::escape(own).replace(r"\*", ".*")),
                None => {
                    modules.names.insert(own.to_owned());
                    continue;
                }
            };
            modules.patterns.extend(Regex::new(&pattern));
        }
        modules
    }

    pub fn contains(&self, module: &str) -> bool {
        let dots = || module.match_indices('.').map(|(dot, _)| dot);
        let is_named_from = |start: usize| {
            dots().filter(|&end| end > start).chain([module.len()]).any(|end| self.names.contains(&module[start..end]))
        };
        (!self.names.is_empty() && dots().map(|dot| dot + 1).chain([0]).any(is_named_from))
            || self.patterns.iter().any(|pattern| pattern.is_match(module).unwrap_or(false))
    }
}
