//! Finds stop strings in a text that arrives in pieces, in time linear in the text (Knuth-Morris-Pratt).

#[derive(Debug, Default)]
pub struct StopStrings(Vec<Pattern>);

#[derive(Debug)]
struct Pattern {
    text: String,
    /// For each length matched, the longest shorter match that is then still alive.
    fallback: Vec<u32>,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { fallback: vec![0; text.len() + 1], text };
        for length in 1..pattern.text.len() {
            let matched = pattern.advance(pattern.fallback[length] as usize, pattern.text.as_bytes()[length]);
            pattern.fallback[length + 1] = matched as u32;
        }
        pattern
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.fallback[matched] as usize;
        }
        matched + 1
    }
}

impl StopStrings {
    /// None may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self(stops.into_iter().map(Pattern::new).collect())
    }
}

/// The progress of one text against one [`StopStrings`].
pub struct StopMatcher {
    matched: Vec<usize>,
    /// Text that may yet turn out to start a stop string.
    held: String,
}

impl StopMatcher {
    pub fn new(stops: &StopStrings) -> Self {
        Self { matched: vec![0; stops.0.len()], held: String::new() }
    }

    /// Appends to `released` what can no longer be part of a stop string. If `may_stop` and one is completed, returns
    /// it, having released exactly the text before it. Of two that end together, the longer wins.
    pub fn push<'a>(
        &mut self,
        stops: &'a StopStrings,
        piece: &str,
        may_stop: bool,
        released: &mut String,
    ) -> Option<&'a str> {
        if stops.0.is_empty() {
            released.push_str(piece);
            return None;
        }
        let start = self.held.len();
        self.held.push_str(piece);
        for (position, byte) in (start..).zip(piece.bytes()) {
            let mut found = "";
            for (pattern, matched) in stops.0.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if *matched == pattern.text.len() && *matched > found.len() {
                    found = &pattern.text;
                }
            }
            if may_stop && !found.is_empty() {
                self.held.truncate(position + 1 - found.len());
                self.flush(released);
                return Some(found);
            }
        }
        let settled = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        released.push_str(self.held.drain(..settled).as_str());
        None
    }

    /// Ends the text.
    pub fn flush(&mut self, released: &mut String) {
        released.push_str(&self.held);
        self.held.clear();
        self.matched.fill(0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// What each piece releases, then what the flush does; and the stop that was found.
    fn run(stops: &[impl ToString], pieces: &[impl AsRef<str>]) -> (Vec<String>, Option<String>) {
        let stops = StopStrings::new(stops.iter().map(ToString::to_string).collect());
        let mut matcher = StopMatcher::new(&stops);
        let mut releases = Vec::new();
        for piece in pieces {
            let mut released = String::new();
            let found = matcher.push(&stops, piece.as_ref(), true, &mut released);
            releases.push(released);
            if let Some(found) = found {
                return (releases, Some(found.to_owned()));
            }
        }
        let mut rest = String::new();
        matcher.flush(&mut rest);
        releases.push(rest);
        (releases, None)
    }

    #[test]
    fn a_stop_across_two_pieces_is_never_released() {
        assert_eq!(run(&["EF"], &["DE", "FG"]), (vec!["D".into(), String::new()], Some("EF".into())));
    }

    #[test]
    fn held_text_is_released_when_the_match_fails_or_the_text_ends() {
        assert_eq!(run(&["EF"], &["DE", "GE"]).0, ["D", "EG", "E"]);
    }

    proptest! {
        #[test]
        fn any_split_equals_a_search_of_the_whole_text(
            stops in vec("[abéè]{1,4}", 0..4),
            pieces in vec("[abéè]{0,3}", 0..12),
        ) {
            let text = pieces.concat();
            let matches = stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start, stop)));
            let expected = match matches.min() {
                Some((_, start, stop)) => (text[..start].to_owned(), Some(stop.clone())),
                None => (text.clone(), None),
            };
            let (releases, found) = run(&stops, &pieces);
            prop_assert_eq!((releases.concat(), found), expected);
        }
    }
}
