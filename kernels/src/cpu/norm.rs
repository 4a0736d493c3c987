//! Norms of a row, and of a row that is spread over ranks.

use std::ops::Range;

use super::CpuBackend;
use super::buffer::Rows;
use super::elementwise::{add, sum, sum_of_squares};
use super::group::Group;
use crate::{Error, Norm, NormKind, Result, WideNorm};

pub fn normalise(values: &mut [f32], norm: &Norm<CpuBackend>) {
    match norm.kind {
        NormKind::Identity => return,
        NormKind::Rms => {}
        NormKind::Centred => {
            let mean = sum(values) / values.len() as f32;
            values.iter_mut().for_each(|value| *value -= mean);
        }
    }
    rescale(values, sum_of_squares(values) / values.len() as f32, norm);
}

pub fn normalise_into(row: &[f32], norm: &Norm<CpuBackend>, out: &mut [f32]) {
    out.copy_from_slice(row);
    normalise(out, norm);
}

pub fn normalise_heads(heads: &mut [f32], head_size: usize, norm: Option<&Norm<CpuBackend>>) {
    if let Some(norm) = norm {
        heads.chunks_mut(head_size).for_each(|head| normalise(head, norm));
    }
}

pub fn sum_normalised(hidden: &Rows, norm: &Norm<CpuBackend>, rows: &Range<usize>) -> Result<Vec<f32>> {
    if rows.end > hidden.rows() {
        return Err(Error::Unsupported(format!("rows {rows:?} are not among the {} of a step", hidden.rows())));
    }
    let (mut sums, mut normed) = (vec![0.0; hidden.width], vec![0.0; hidden.width]);
    for row in rows.clone() {
        normalise_into(hidden.row(row), norm, &mut normed);
        add(&mut sums, &normed);
    }
    Ok(sums)
}

pub fn normalise_wide(
    qkv: &mut Rows,
    rows: usize,
    norms: &[WideNorm<CpuBackend>; 2],
    group: Option<&mut Group>,
) -> Result<()> {
    let mut mean_squares: Vec<[f32; 2]> = (0..rows)
        .map(|row| norms.each_ref().map(|wide| wide.share * sum_of_squares(&qkv.row(row)[wide.columns.clone()])))
        .collect();
    if let Some(group) = group {
        group.all_reduce(mean_squares.as_flattened_mut())?;
    }
    for (row, mean_squares) in mean_squares.into_iter().enumerate() {
        for (wide, mean_square) in norms.iter().zip(mean_squares) {
            rescale(&mut qkv.row_mut(row)[wide.columns.clone()], mean_square, &wide.norm);
        }
    }
    Ok(())
}

fn rescale(values: &mut [f32], mean_square: f32, norm: &Norm<CpuBackend>) {
    let scale = (mean_square + norm.epsilon).sqrt().recip();
    values.iter_mut().zip(&norm.weight).for_each(|(value, weight)| *value = *value * scale * weight);
    if let Some(bias) = &norm.bias {
        add(values, bias);
    }
}
