//! Names for the nodes of the prefix tree.

use std::hash::{Hash, Hasher};

use flotilla_proto::internal::PAGE_TOKENS;
use sha2::{Digest, Sha256};

/// A digest of a page's tokens, its marks and its parent's key, and so of everything that the page's KV depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageKey([u8; 32]);

impl Hash for PageKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(&self.0[..8]);
    }
}

/// A page's position, and something beside tokens that it and all later pages depend on.
pub type Mark = (usize, Vec<u8>);

/// The keys of a sequence's full pages, from the root down.
#[derive(Debug)]
pub struct PagePath {
    root: PageKey,
    keys: Vec<PageKey>,
    /// Those of pages that are not full yet, the last first.
    marks: Vec<Mark>,
}

impl PagePath {
    /// `marks` ascend.
    pub fn new(salt: &[u8], tokens: &[u32], marks: &[Mark]) -> Self {
        // The tags keep a crafted salt from naming an inner node of someone else's tree.
        let root = PageKey(Sha256::new_with_prefix(b"root").chain_update(salt).finalize().into());
        let marks = marks.iter().rev().cloned().collect();
        let mut path = Self { root, keys: Vec::with_capacity(tokens.len() / PAGE_TOKENS), marks };
        path.extend(tokens);
        path
    }

    /// Catches up with `tokens`, which must begin with those seen so far.
    pub fn extend(&mut self, tokens: &[u32]) {
        for page in &tokens.as_chunks::<PAGE_TOKENS>().0[self.keys.len()..] {
            let parent = self.keys.last().unwrap_or(&self.root);
            let mut digest = Sha256::new_with_prefix(b"page")
                .chain_update(parent.0)
                .chain_update(page.map(u32::to_le_bytes).as_flattened());
            while let Some((_, mark)) = self.marks.pop_if(|(position, _)| *position == self.keys.len()) {
                digest.update(mark);
            }
            self.keys.push(PageKey(digest.finalize().into()));
        }
    }

    pub fn keys(&self) -> &[PageKey] {
        &self.keys
    }
}
