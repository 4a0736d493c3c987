//! A parameter is a view of a stored tensor, so fused, interleaved and transposed tensors need no code of their own.

use std::ops::Range;

/// As a checkpoint stores it, row-major.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
}

/// An `[out, in]` matrix. A vector is a matrix of one column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub tensor: Tensor,
    pub columns: usize,
    /// Stored elements from one column to the next. It is 1 unless the tensor is stored `[in, out]`.
    pub column_stride: usize,
    runs: Vec<RowRun>,
}

/// Evenly spaced rows. Element (r, c) is the tensor's element `first + r * row_stride + c * column_stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRun {
    pub first: usize,
    pub rows: usize,
    pub row_stride: usize,
}

impl Tensor {
    pub(crate) fn new(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.to_vec() }
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }
}

impl Parameter {
    pub(crate) fn matrix(name: impl Into<String>, rows: usize, columns: usize) -> Self {
        Self::view(Tensor::new(name, &[rows, columns]), RowRun { first: 0, rows, row_stride: columns }, columns, 1)
    }

    /// All of a tensor's elements, whatever its shape.
    pub(crate) fn vector(name: impl Into<String>, shape: &[usize]) -> Self {
        Self::view(Tensor::new(name, shape), RowRun { first: 0, rows: shape.iter().product(), row_stride: 1 }, 1, 1)
    }

    pub(crate) fn view(tensor: Tensor, run: RowRun, columns: usize, column_stride: usize) -> Self {
        Self { tensor, columns, column_stride, runs: vec![run] }
    }

    pub fn rows(&self) -> usize {
        self.runs.iter().map(|run| run.rows).sum()
    }

    /// Where these rows are stored, top to bottom.
    pub fn runs(&self, rows: Range<usize>) -> Vec<RowRun> {
        let mut end = 0;
        let cut = |run: &RowRun| {
            let start = end;
            end += run.rows;
            let (from, to) = (rows.start.max(start), rows.end.min(end));
            (from < to).then(|| RowRun { first: run.first + (from - start) * run.row_stride, rows: to - from, ..*run })
        };
        self.runs.iter().filter_map(cut).collect()
    }

    /// The stored element that starts each row. For a vector, these are its values.
    pub fn row_starts(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| (0..run.rows).map(move |row| run.first + row * run.row_stride))
    }

    /// The parameter whose rows are these rows of this one.
    pub(crate) fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        let starts: Vec<usize> = self.row_starts().collect();
        let mut runs: Vec<RowRun> = Vec::new();
        for first in rows.map(|row| starts[row]) {
            match runs.last_mut() {
                Some(run) if run.rows == 1 && first > run.first => (run.rows, run.row_stride) = (2, first - run.first),
                Some(run) if first == run.first + run.rows * run.row_stride => run.rows += 1,
                _ => runs.push(RowRun { first, rows: 1, row_stride: self.runs[0].row_stride }),
            }
        }
        Self { tensor: self.tensor.clone(), runs, ..*self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_is_stored_in_few_runs_and_can_be_cut_anywhere() {
        let order = [0, 1, 2, 3, 4, 6, 8, 5, 7, 9];
        let parameter = Parameter::matrix("weight", 10, 3).select(order.into_iter());
        assert_eq!(parameter.runs(0..10).len(), 3);
        for start in 0..10 {
            for end in start..=10 {
                let runs = parameter.runs(start..end);
                let rows = runs.iter().flat_map(|run| (0..run.rows).map(|row| (run.first + row * run.row_stride) / 3));
                assert_eq!(rows.collect::<Vec<_>>(), order[start..end]);
            }
        }
    }
}
