//! SentencePiece's two ways of cutting a text into pieces. Both leave a character that no piece covers by itself.
//!
//! The `tokenizers` crate's models differ from these where scores tie, and take typed control pieces for tokens.

use std::cmp::{Ordering, Reverse};
use std::collections::{BinaryHeap, HashMap};

/// How much less likely than the rarest piece an unknown character is.
const UNKNOWN_PENALTY: f32 = 10.0;

pub struct Scores {
    by_piece: HashMap<String, f32>,
    longest: usize,
    unknown: f32,
}

/// Two neighbours that would make the piece `start..end`.
struct Join {
    score: f32,
    start: usize,
    end: usize,
}

impl Scores {
    pub fn new(by_piece: HashMap<String, f32>) -> Self {
        let longest = by_piece.keys().map(String::len).max().unwrap_or(0);
        Self { longest, unknown: by_piece.values().copied().fold(0.0, f32::min) - UNKNOWN_PENALTY, by_piece }
    }

    /// BPE: joins the neighbours that make the best piece, the leftmost first, until none do.
    pub fn by_joining<'a>(&self, text: &'a str) -> Vec<&'a str> {
        // At the byte where a piece starts: where it ends, and where the one before it starts.
        let (mut ends, mut previous) = (vec![None; text.len() + 1], vec![None; text.len() + 1]);
        for (start, letter) in text.char_indices() {
            ends[start] = Some(start + letter.len_utf8());
            previous[start + letter.len_utf8()] = Some(start);
        }
        let join = |ends: &[Option<usize>], start: usize| {
            let end = ends[ends[start]?]?;
            Some(Join { score: *self.by_piece.get(&text[start..end])?, start, end })
        };
        let mut joins: BinaryHeap<_> = (0..text.len()).filter_map(|start| join(&ends, start)).collect();
        while let Some(Join { start, end, .. }) = joins.pop() {
            // Either neighbour may have been joined to another since.
            let Some(middle) = ends[start].filter(|&middle| ends[middle] == Some(end)) else { continue };
            (ends[start], ends[middle], previous[end]) = (Some(end), None, Some(start));
            joins.extend(previous[start].into_iter().chain([start]).filter_map(|start| join(&ends, start)));
        }
        ends.iter().enumerate().filter_map(|(start, &end)| Some(&text[start..end?])).collect()
    }

    /// Unigram: the cut with the highest sum of scores.
    pub fn by_likelihood<'a>(&self, text: &'a str) -> Vec<&'a str> {
        // For each prefix: its best score, and where its last piece then starts.
        let mut best: Vec<Option<(f32, usize)>> = vec![None; text.len() + 1];
        for (start, first) in text.char_indices() {
            let before = best[start].map_or(0.0, |(score, _)| score);
            let lengths = text[start..].char_indices().map(|(offset, letter)| offset + letter.len_utf8());
            for length in lengths.take_while(|&length| length <= self.longest.max(first.len_utf8())) {
                let known = self.by_piece.get(&text[start..start + length]).copied();
                let Some(score) = known.or((length == first.len_utf8()).then_some(self.unknown)) else { continue };
                if best[start + length].is_none_or(|(rival, _)| before + score > rival) {
                    best[start + length] = Some((before + score, start));
                }
            }
        }
        let (mut pieces, mut end) = (Vec::new(), text.len());
        while let Some((_, start)) = best[end] {
            pieces.push(&text[start..end]);
            end = start;
        }
        pieces.reverse();
        pieces
    }
}

impl Ord for Join {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(Reverse(self.start).cmp(&Reverse(other.start)))
    }
}

impl PartialOrd for Join {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Join {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Join {}
