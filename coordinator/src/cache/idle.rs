//! The order in which cached pages are evicted.

use super::PageId;

#[derive(Clone, Copy)]
struct Link {
    older: u32,
    newer: u32,
}

/// A circular list threaded through an array, so that a page joins or leaves in constant time.
pub struct IdleList {
    /// One for each page, then one that stands for both ends.
    links: Vec<Link>,
    ends: u32,
    len: usize,
}

impl IdleList {
    pub fn new(pages: u32) -> Self {
        Self { links: vec![Link { older: pages, newer: pages }; pages as usize + 1], ends: pages, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push_newest(&mut self, page: PageId) {
        let older = self.links[self.ends as usize].older;
        self.links[page.index()] = Link { older, newer: self.ends };
        self.links[older as usize].newer = page.0;
        self.links[self.ends as usize].older = page.0;
        self.len += 1;
    }

    /// `page` must be in the list.
    pub fn remove(&mut self, page: PageId) {
        let Link { older, newer } = self.links[page.index()];
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
        self.len -= 1;
    }

    pub fn pop_oldest(&mut self) -> Option<PageId> {
        let page = (self.len > 0).then(|| PageId(self.links[self.ends as usize].newer))?;
        self.remove(page);
        Some(page)
    }
}
