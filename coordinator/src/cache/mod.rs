//! A replica's KV pages, and the prefix cache over them.
//!
//! The cache is a radix tree with a page to a node. A node is found by the digest of its path, so the tree needs no
//! pointers and every operation takes constant time a page.

mod idle;
mod path;
mod states;

use std::collections::{HashMap, hash_map::Entry};

use idle::IdleList;
pub use path::{Mark, PageKey, PagePath};
pub use states::{Occasion, SavedStates};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageId(pub u32);

impl PageId {
    fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Default)]
struct Page {
    /// More than one only if it is in the tree.
    owners: u32,
    key: Option<PageKey>,
}

/// Each page is owned, idle (in the tree, with no owner) or free.
pub struct PagePool {
    pages: Vec<Page>,
    tree: HashMap<PageKey, PageId>,
    idle: IdleList,
    /// A stack, so that a pool which is committed lazily touches little memory.
    free: Vec<PageId>,
}

impl PagePool {
    pub fn new(pages: u32) -> Self {
        Self {
            pages: vec![Page::default(); pages as usize],
            tree: HashMap::with_capacity(pages as usize),
            idle: IdleList::new(pages),
            free: (0..pages).rev().map(PageId).collect(),
        }
    }

    pub fn owned(&self) -> usize {
        self.pages.len() - self.available()
    }

    pub fn contains(&self, key: &PageKey) -> bool {
        self.tree.contains_key(key)
    }

    /// A page for one owner to write, evicting the least recently used if none is free.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| self.idle.pop_oldest())?;
        let page = &mut self.pages[id.index()];
        if let Some(key) = page.key.take() {
            self.tree.remove(&key);
        }
        page.owners = 1;
        Some(id)
    }

    /// Takes `count` pages, which begin with the longest cached prefix of `keys`, and says how long that is.
    /// Takes nothing unless `spare` pages would still be available.
    pub fn claim(&mut self, keys: &[PageKey], count: usize, spare: usize) -> Option<(Vec<PageId>, usize)> {
        let mut claimed: Vec<_> = keys.iter().map_while(|key| self.tree.get(key).copied()).collect();
        let already_owned = claimed.iter().filter(|id| self.pages[id.index()].owners > 0).count();
        if count - already_owned + spare > self.available() {
            return None;
        }
        for &id in &claimed {
            let page = &mut self.pages[id.index()];
            if page.owners == 0 {
                self.idle.remove(id);
            }
            page.owners += 1;
        }
        let cached = claimed.len();
        claimed.extend((cached..count).map_while(|_| self.allocate()));
        Some((claimed, cached))
    }

    /// Offers an owned page to the tree. If the tree has its twin already, it stays private.
    pub fn publish(&mut self, id: PageId, key: PageKey) {
        if let Entry::Vacant(node) = self.tree.entry(key) {
            node.insert(id);
            self.pages[id.index()].key = Some(key);
        }
    }

    /// Gives up a sequence's pages, of which the first hold the contents named by `keys`.
    /// They go leaf first, so that no page is evicted before its descendants.
    pub fn release(&mut self, pages: &[PageId], keys: &[PageKey]) {
        for (position, &id) in pages.iter().enumerate().rev() {
            if let Some(&key) = keys.get(position)
                && self.pages[id.index()].key.is_none()
            {
                self.refresh_twin(id, key);
            }
            let page = &mut self.pages[id.index()];
            page.owners -= 1;
            match (page.owners, page.key) {
                (0, Some(_)) => self.idle.push_newest(id),
                (0, None) => self.free.push(id),
                _ => {}
            }
        }
    }

    /// The descendants of a private page hang from its twin in the tree, which must outlast them.
    fn refresh_twin(&mut self, private: PageId, key: PageKey) {
        match self.tree.get(&key) {
            None => self.publish(private, key),
            Some(&twin) if self.pages[twin.index()].owners == 0 => {
                self.idle.remove(twin);
                self.idle.push_newest(twin);
            }
            Some(_) => {}
        }
    }

    fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }
}

#[cfg(test)]
mod tests {
    use flotilla_proto::internal::PAGE_TOKENS;

    use super::*;

    impl PagePool {
        /// Panics unless the pool agrees with `held`, every page of every running sequence.
        pub fn assert_held(&self, held: impl Iterator<Item = PageId>) {
            let mut owners = vec![0; self.pages.len()];
            held.for_each(|id| owners[id.index()] += 1);
            assert_eq!(self.pages.iter().map(|page| page.owners).collect::<Vec<_>>(), owners);
            assert!(self.pages.iter().all(|page| page.owners <= 1 || page.key.is_some()), "a private page is shared");
            assert_eq!(self.owned(), owners.iter().filter(|&&count| count > 0).count(), "a page leaked");
            assert!(self.free.iter().all(|id| owners[id.index()] == 0 && self.pages[id.index()].key.is_none()));
            assert!(self.tree.iter().all(|(key, id)| self.pages[id.index()].key == Some(*key)));
        }
    }

    /// One page for each of `fills`.
    fn path(salt: &str, fills: &[u32]) -> PagePath {
        let tokens: Vec<_> = fills.iter().flat_map(|&fill| [fill; PAGE_TOKENS]).collect();
        PagePath::new(salt.as_bytes(), &tokens, &[])
    }

    fn publish_all(pool: &mut PagePool, pages: &[PageId], path: &PagePath) {
        pages.iter().zip(path.keys()).for_each(|(&id, &key)| pool.publish(id, key));
    }

    /// Runs a sequence to its end, and says how many pages it found cached.
    fn run(pool: &mut PagePool, path: &PagePath) -> usize {
        let (pages, cached) = pool.claim(path.keys(), path.keys().len(), 0).unwrap();
        publish_all(pool, &pages, path);
        pool.release(&pages, path.keys());
        pool.assert_held([].into_iter());
        cached
    }

    #[test]
    fn a_hit_needs_the_same_salt_and_the_same_ancestors() {
        let mut pool = PagePool::new(32);
        assert_eq!(run(&mut pool, &path("", &[1, 2, 3])), 0);
        assert_eq!(run(&mut pool, &path("", &[1, 2, 4])), 2);
        assert_eq!(run(&mut pool, &path("", &[2, 3])), 0);
        assert_eq!(run(&mut pool, &path("tenant", &[1, 2, 3])), 0);
        assert_eq!(run(&mut pool, &path("tenant", &[1, 2, 3])), 3);
    }

    #[test]
    fn eviction_takes_the_leaves_of_the_least_recently_used_path() {
        let mut pool = PagePool::new(6);
        let (first, second) = (path("", &[1, 2, 3]), path("", &[4, 5, 6]));
        for path in [&first, &second, &first, &path("", &[7, 8])] {
            run(&mut pool, path);
        }
        let cached = |path: &PagePath| path.keys().iter().map(|key| pool.contains(key)).collect::<Vec<_>>();
        assert_eq!(cached(&first), [true, true, true]);
        assert_eq!(cached(&second), [true, false, false]);
    }

    #[test]
    fn a_claim_that_does_not_fit_takes_nothing() {
        let mut pool = PagePool::new(4);
        let prefix = path("", &[1, 2]);
        run(&mut pool, &prefix);
        assert!(pool.claim(prefix.keys(), 5, 0).is_none());
        assert!(pool.claim(prefix.keys(), 4, 1).is_none());
        assert_eq!(pool.owned(), 0);
        assert_eq!(pool.claim(prefix.keys(), 3, 1).unwrap().1, 2);
        assert_eq!(pool.claim(prefix.keys(), 3, 0).unwrap().1, 2, "shared pages cost nothing");
    }

    #[test]
    fn a_page_computed_twice_keeps_its_descendants_reachable() {
        let mut pool = PagePool::new(3);
        let (short, long) = (path("", &[1]), path("", &[1, 2]));
        let (short_pages, _) = pool.claim(short.keys(), 1, 0).unwrap();
        let (long_pages, _) = pool.claim(long.keys(), 2, 0).unwrap();
        publish_all(&mut pool, &short_pages, &short);
        publish_all(&mut pool, &long_pages, &long);
        pool.release(&short_pages, short.keys());
        let evicted = pool.allocate().unwrap();
        pool.release(&[evicted], &[]);
        pool.release(&long_pages, long.keys());
        assert_eq!(run(&mut pool, &long), 2);
    }
}
