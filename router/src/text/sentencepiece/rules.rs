//! A model's normalisation rules, such as NFKC: a double-array trie of texts, and their replacements.

pub struct Rules {
    units: Vec<u32>,
    /// Each ends with a zero byte.
    replacements: String,
}

impl Rules {
    /// The trie's length in bytes comes first. A model without rules has no bytes at all.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (length, rest) = bytes.split_first_chunk().or(bytes.is_empty().then_some((&[0; 4], &[])))?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let units = trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
        Some(Self { units, replacements: String::from_utf8(replacements.to_vec()).ok()? })
    }

    /// Replaces the longest match at each place.
    pub fn apply(&self, mut text: &str, out: &mut String) {
        while let Some(first) = text.chars().next() {
            let (length, replacement) =
                self.longest_match(text).unwrap_or((first.len_utf8(), &text[..first.len_utf8()]));
            out.push_str(replacement);
            text = &text[length..];
        }
    }

    fn longest_match(&self, text: &str) -> Option<(usize, &str)> {
        // A unit packs its label, whether a text ends there, and the offset of its children, which bit 9 scales.
        let children = |node: usize, unit: u32| node ^ ((unit >> 10) << ((unit & 1 << 9) >> 6)) as usize;
        let mut node = children(0, *self.units.first()?);
        let mut longest = None;
        for (byte, length) in text.bytes().zip(1..) {
            node ^= usize::from(byte);
            let Some(&unit) = self.units.get(node).filter(|&&unit| unit & (1 << 31 | 0xFF) == u32::from(byte)) else {
                break;
            };
            node = children(node, unit);
            if unit & 1 << 8 != 0 && text.is_char_boundary(length) {
                longest = Some((length, self.units.get(node)? & !(1 << 31)));
            }
        }
        let (length, start) = longest?;
        Some((length, self.replacements.get(start as usize..)?.split('\0').next()?))
    }
}
