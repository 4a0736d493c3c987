//! Drafts what followed a sequence's last tokens when they last occurred in it.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;

/// Only the latest occurrences are compared, which bounds the time for a text that repeats itself.
const MOST_CANDIDATES: usize = 32;

/// Indexes the n-grams of the shortest length by where they end. A hash that collides costs a comparison.
#[derive(Default)]
pub struct Lookup {
    latest: HashMap<u64, u32>,
    /// For each end that has been indexed: the one before with the same hash, or 0.
    earlier: Vec<u32>,
}

impl Lookup {
    /// `tokens` begin with those of the last call. The longest match wins, and among equals the latest.
    pub fn draft(&mut self, tokens: &[u32], lengths: &RangeInclusive<usize>, count: usize) -> Vec<u32> {
        for end in self.earlier.len()..=tokens.len() {
            let key = end.checked_sub(*lengths.start()).map(|start| self.latest.hasher().hash_one(&tokens[start..end]));
            self.earlier.push(key.and_then(|key| self.latest.insert(key, end as u32)).unwrap_or(0));
        }
        let ends =
            std::iter::successors(Some(tokens.len()), |&end| Some(self.earlier[end] as usize).filter(|&it| it > 0));
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(*lengths.end());
            pairs.take_while(|(one, other)| one == other).count()
        };
        let best = ends.skip(1).take(MOST_CANDIDATES).map(|end| (matched(end), end)).max();
        match best.filter(|(length, _)| lengths.contains(length)) {
            // What reaches the sequence's end is a loop, which goes round again.
            Some((_, end)) => tokens[end..].iter().copied().cycle().take(count).collect(),
            None => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_then_the_latest_and_a_loop_goes_on() {
        let draft = |tokens: &[u32], lengths| Lookup::default().draft(tokens, &lengths, 3);
        let tokens = [1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 2, 3];
        assert_eq!(draft(&tokens, 2..=8), [4, 5, 6]);
        assert_eq!(draft(&tokens, 2..=2), [7, 8, 1]);
        assert_eq!(draft(&tokens, 4..=8), [0_u32; 0]);
        assert_eq!(draft(&[5, 6, 5, 6], 2..=8), [5, 6, 5]);
        assert_eq!(draft(&[5], 2..=8), [0_u32; 0]);

        let mut growing = Lookup::default();
        for length in 1..=tokens.len() {
            assert_eq!(growing.draft(&tokens[..length], &(1..=8), 3), draft(&tokens[..length], 1..=8));
        }
    }
}
