//! Tells a matrix's format from the tensors that a checkpoint has for it.

use std::collections::BTreeMap;

use flotilla_models::{Architecture, Quantisation, Scheme, Tensor};
use safetensors::Dtype;

use super::numbers::{FLOATS, Numbers};
use super::{PackedTensor, floats, integers, normal_floats};
use crate::error::{Error, Result};
use crate::loader::store::{Entry, Store, problem};

/// Each of these is in only one family of formats.
const MARKS: [&str; 4] = ["qweight", "weight_packed", normal_floats::STATE, "weight_scale_2"];
/// Scales and offsets of activations, which a product of wider values has no use for, and a copy of a shape.
const UNUSED: &str = "input_scale input_zero_point input_global_scale input_scale_ub activation_scale output_scale \
    output_zero_point q_scale prob_scale q_zero_point k_zero_point v_zero_point k_bias v_bias weight_shape";

const USUAL_GROUP: usize = 128;

/// The tensors of one module, which are taken out of a checkpoint's as they are recognised.
pub struct Parts<'a> {
    pub(super) store: &'a Store,
    entries: &'a mut BTreeMap<String, Entry>,
    pub(super) wanted: &'a Tensor,
    quantisation: Option<&'a Quantisation>,
}

/// Experts in one tensor are no module, so their parts are named after the tensor.
fn part_name(tensor: &str, part: &str) -> String {
    match (tensor.strip_suffix(".weight"), part) {
        (Some(module), _) => format!("{module}.{part}"),
        (None, "weight") => tensor.to_owned(),
        (None, _) => format!("{tensor}_{part}"),
    }
}

/// Whether a matrix is stored in another shape than its own.
pub fn is_packed(entries: &BTreeMap<String, Entry>, tensor: &str) -> bool {
    MARKS.iter().any(|mark| entries.contains_key(&part_name(tensor, mark)))
}

/// A part that the settings call for and that no matrix has, with that setting. The weights would load, and be wrong.
pub fn missing_part(entries: &BTreeMap<String, Entry>, of: &Quantisation) -> Option<(&'static str, &'static str)> {
    let has = |part: &str| entries.keys().any(|name| name.ends_with(part));
    of.promised_parts.iter().copied().find(|(part, _)| !has(part) && MARKS.into_iter().any(has))
}

/// Whether a tensor that a quantiser left behind has no bearing on the answers.
pub fn is_idle(store: &Store, model: &Architecture, name: &str, entry: &Entry) -> Result<bool> {
    if UNUSED.split(' ').any(|ending| name.strip_suffix(ending).is_some_and(|start| start.ends_with(['.', '_']))) {
        return Ok(true);
    }
    // A head that is tied to the embedding may have been packed and saved all the same.
    let is_of_unused = |(dot, _)| model.is_ignorable(&format!("{}.weight", &name[..dot]));
    if !name.ends_with(".bias") && name.match_indices('.').any(is_of_unused) {
        return Ok(true);
    }
    // AutoGPTQ gives every projection a bias, and compressed-tensors may keep a symmetric scheme's zero points.
    Ok((name.ends_with(".bias") || name.ends_with("_zero_point")) && store.all(entry)?.iter().all(|&byte| byte == 0))
}

impl<'a> Parts<'a> {
    pub fn new(
        store: &'a Store,
        entries: &'a mut BTreeMap<String, Entry>,
        wanted: &'a Tensor,
        quantisation: Option<&'a Quantisation>,
    ) -> Self {
        Self { store, entries, wanted, quantisation: quantisation.filter(|it| it.scheme != Scheme::AtLoad) }
    }

    /// None, with nothing taken, for a tensor that is not packed.
    pub fn unpacker(&mut self) -> Result<Option<Box<dyn PackedTensor>>> {
        if self.wanted.shape.len() < 2 {
            return Ok(None);
        }
        let bytes = self.dtype("weight").filter(|dtype| matches!(dtype, Dtype::F8_E4M3 | Dtype::I8));
        let mark = MARKS.into_iter().find(|mark| self.dtype(mark).is_some());
        let Some(mark) = mark.or(bytes.and(Some("weight"))) else { return Ok(None) };
        let Some(scheme) = self.quantisation.map(|quantisation| quantisation.scheme) else {
            return Err(self.refuse(mark, "is quantised, but config.json has no `quantization_config`; restore it"));
        };
        if let Some(dtype) = bytes.filter(|_| mark == "weight") {
            // Other tools keep two codes in such a byte, or have scales that mean something else.
            if dtype == Dtype::I8 && scheme != Scheme::CompressedTensors {
                return Err(self.refuse(mark, format!("is I8, which has no place in {scheme}")));
            }
            return floats::bytes(self, dtype).map(Some);
        }
        if mark == "weight_scale_2" && self.wanted.shape.len() <= 3 {
            return floats::nvfp4(self, ["weight", mark], |scale| scale).map(Some);
        }
        let &[rows, columns] = &self.wanted.shape[..] else {
            return Err(
                self.refuse(mark, "holds several experts, which only FP8 and ModelOpt may; save them one by one")
            );
        };
        let shape = [rows, columns];
        Ok(Some(match (mark, scheme) {
            ("qweight", Scheme::Gptq { version }) => integers::gptq(self, shape, version),
            ("qweight", Scheme::Awq) => integers::awq(self, shape),
            ("weight_packed", _) if self.dtype(mark) == Some(Dtype::I32) => integers::compressed(self, shape),
            ("weight_packed", _) => floats::nvfp4(self, [mark, "weight_global_scale"], f32::recip),
            (normal_floats::STATE, _) => normal_floats::nf4(self, shape),
            _ => Err(self.refuse(mark, format!("has no place in {scheme}, which config.json names"))),
        }?))
    }

    /// What the config says, which settles the size of a group where the last one is short.
    ///
    /// The size for this tensor comes first. The forecast has none for a tower, a router or experts that are stored
    /// otherwise than usual.
    pub(super) fn declared_groups(&self) -> Vec<usize> {
        let Some(Quantisation { packings, group_sizes, .. }) = self.quantisation else { return Vec::new() };
        let own = packings.get(&self.wanted.name).and_then(|packing| packing.group);
        own.into_iter().chain(group_sizes.iter().copied()).collect()
    }

    pub(super) fn peek(&self, part: &str) -> Option<&Entry> {
        self.entries.get(&part_name(&self.wanted.name, part))
    }

    pub(super) fn dtype(&self, part: &str) -> Option<Dtype> {
        self.peek(part).map(|entry| entry.dtype)
    }

    /// A part of one of these types, for which `fit` makes something of the shape.
    pub(super) fn take_if<T>(
        &mut self,
        part: &str,
        dtypes: &[Dtype],
        fit: impl FnOnce(&[usize]) -> Option<T>,
    ) -> Result<(Entry, T)> {
        let entry =
            self.peek(part).ok_or_else(|| self.refuse(part, "is missing; download the checkpoint again"))?.clone();
        if !dtypes.contains(&entry.dtype) {
            return Err(self.refuse(part, format!("is {}, which is not supported there", entry.dtype)));
        }
        let Some(fitted) = fit(&entry.shape) else {
            let (found, wanted) = (&entry.shape, &self.wanted.shape);
            let problem = format!("has shape {found:?}, which is no supported packing of config.json's {wanted:?}");
            return Err(self.refuse(part, problem));
        };
        self.entries.remove(&part_name(&self.wanted.name, part));
        Ok((entry, fitted))
    }

    pub(super) fn take(&mut self, part: &str, dtype: Dtype, shape: &[usize]) -> Result<Entry> {
        Ok(self.take_if(part, &[dtype], |found| (found == shape).then_some(()))?.0)
    }

    /// So many scales, in any shape.
    pub(super) fn take_floats(&mut self, part: &str, count: usize) -> Result<Entry> {
        Ok(self.take_if(part, FLOATS, |shape| (shape.iter().product::<usize>() == count).then_some(()))?.0)
    }

    pub(super) fn take_float(&mut self, part: &str) -> Result<f32> {
        Ok(Numbers::read(self.store, &self.take_floats(part, 1)?)?.float(0))
    }

    pub(super) fn refuse(&self, part: &str, what: impl std::fmt::Display) -> Error {
        let message = format!("tensor {:?} {what}", part_name(&self.wanted.name, part));
        match self.peek(part) {
            Some(entry) => problem(self.store.path(entry), message),
            None => Error::Weights(message),
        }
    }
}

/// How many of `size` rows or columns share a scale, given `count` scales. None if no even division gives that.
pub(super) fn group_size(size: usize, count: usize, declared: &[usize]) -> Option<usize> {
    let even = size.checked_div(count).filter(|_| size.is_multiple_of(count));
    declared.iter().copied().chain([USUAL_GROUP]).chain(even).find(|&group| size.div_ceil(group) == count)
}

#[cfg(test)]
mod tests {
    use super::group_size;

    #[test]
    fn a_short_last_block_is_not_mistaken_for_an_even_division() {
        assert_eq!([&[][..], &[128], &[96]].map(|sizes| group_size(192, 2, sizes)), [Some(128), Some(128), Some(96)]);
        assert_eq!(group_size(100, 2, &[128, 64]), Some(64), "a block may have fewer rows than columns");
        assert_eq!([group_size(192, 3, &[128]), group_size(192, 5, &[128])], [Some(64), None]);
    }
}
