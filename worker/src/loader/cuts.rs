//! Which part of which parameters a matrix on the device holds.

use std::ops::Range;

use flotilla_models::Parameter;

use super::Loader;

#[derive(Clone)]
pub struct MatrixCut {
    /// Top to bottom, each with its rows.
    pub parts: Vec<(Parameter, Range<usize>)>,
    pub columns: Range<usize>,
}

impl Loader<'_> {
    /// That of the matrix which was loaded with this parameter on top.
    pub fn cut_of(&self, first: &Parameter) -> Option<MatrixCut> {
        self.cuts.borrow().iter().find(|cut| cut.parts[0].0 == *first).cloned()
    }

    pub(super) fn note_cut(&self, parts: &[(&Parameter, Range<usize>)], columns: &Range<usize>) {
        let parts = parts.iter().map(|(parameter, rows)| ((*parameter).clone(), rows.clone())).collect();
        self.cuts.borrow_mut().push(MatrixCut { parts, columns: columns.clone() });
    }
}
