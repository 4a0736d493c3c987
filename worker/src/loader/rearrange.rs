//! Builds a row-major matrix from values that lie in any order.

use std::num::NonZero;
use std::thread;

/// The side of a square that stays in the cache, however its source is laid out.
const TILE: usize = 32;
/// Fewer are not worth a thread.
const VALUES_A_THREAD: usize = 1 << 18;
const MOST_THREADS: usize = 16;

pub fn tabulate<T: Copy + Default + Send>(
    [rows, columns]: [usize; 2],
    value: impl Fn(usize, usize) -> T + Sync,
) -> Vec<T> {
    let mut table = vec![T::default(); rows * columns];
    let fill = &|first_row: usize, part: &mut [T]| {
        for (top, band) in (first_row..).step_by(TILE).zip(part.chunks_mut(TILE * columns)) {
            for left in (0..columns).step_by(TILE) {
                for (row, values) in (top..).zip(band.chunks_mut(columns)) {
                    for (column, place) in (left..).zip(&mut values[left..columns.min(left + TILE)]) {
                        *place = value(row, column);
                    }
                }
            }
        }
    };
    let threads = match table.len() / VALUES_A_THREAD {
        0 | 1 => 1,
        useful => thread::available_parallelism().map_or(1, NonZero::get).min(useful).min(MOST_THREADS),
    };
    let share = rows.div_ceil(threads);
    thread::scope(|scope| {
        let mut parts = (0..).step_by(share.max(1)).zip(table.chunks_mut((share * columns).max(1)));
        let own = parts.next();
        parts.for_each(|(first_row, part)| drop(scope.spawn(move || fill(first_row, part))));
        own.into_iter().for_each(|(first_row, part)| fill(first_row, part));
    });
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_in_its_place_however_threads_and_tiles_divide_the_matrix() {
        for [rows, columns] in [[1, 1], [33, 70], [1031, 517]] {
            let table = tabulate([rows, columns], |row, column| row * columns + column);
            assert!(table.into_iter().eq(0..rows * columns));
        }
    }
}
