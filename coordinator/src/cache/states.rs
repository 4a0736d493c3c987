//! Saved recurrent states. A hybrid model can reuse a prefix only up to one of them.

use std::collections::HashMap;

use super::PageKey;

/// Why a state is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// Prompts part here.
    Branch,
    /// A conversation's next turn will go on from here.
    Turn,
    /// Nothing says that it will be wanted, so it is evicted before the others.
    Spare,
}

struct Saved {
    key: PageKey,
    occasion: Occasion,
    last_use: u64,
}

/// Each is the state after the page that its key names. Workers make copies in the order that they were asked for, so
/// none needs an owner.
pub struct SavedStates {
    /// The states below this one belong to slots.
    first: u32,
    capacity: usize,
    saved: Vec<Saved>,
    places: HashMap<PageKey, usize>,
    uses: u64,
}

impl SavedStates {
    pub fn new(first: u32, capacity: u32) -> Self {
        Self { first, capacity: capacity as usize, saved: Vec::new(), places: HashMap::new(), uses: 0 }
    }

    pub fn len(&self) -> usize {
        self.saved.len()
    }

    pub fn can_save(&self) -> bool {
        self.capacity > 0
    }

    /// The most leading pages of `keys` after which a state is saved.
    pub fn deepest(&self, keys: &[PageKey]) -> usize {
        keys.iter().rposition(|key| self.places.contains_key(key)).map_or(0, |page| page + 1)
    }

    /// The state to copy from, and why it was kept.
    pub fn restore(&mut self, key: &PageKey) -> Option<(u32, Occasion)> {
        let place = *self.places.get(key)?;
        let occasion = self.saved[place].occasion;
        self.touch(place, if occasion == Occasion::Spare { Occasion::Branch } else { occasion });
        Some((self.first + place as u32, occasion))
    }

    /// The state to copy to, unless this one is saved already.
    pub fn save(&mut self, key: PageKey, occasion: Occasion) -> Option<u32> {
        if let Some(&place) = self.places.get(&key) {
            if occasion != Occasion::Spare {
                self.touch(place, occasion);
            }
            return None;
        }
        let place = if self.saved.len() < self.capacity {
            self.saved.push(Saved { key, occasion, last_use: 0 });
            self.saved.len() - 1
        } else {
            let worth = |(_, saved): &(usize, &mut Saved)| (saved.occasion != Occasion::Spare, saved.last_use);
            let (place, evicted) = self.saved.iter_mut().enumerate().min_by_key(worth)?;
            self.places.remove(&std::mem::replace(&mut evicted.key, key));
            place
        };
        self.places.insert(key, place);
        self.touch(place, occasion);
        Some(self.first + place as u32)
    }

    /// The conversation has a later state now.
    pub fn supersede(&mut self, key: &PageKey) {
        if let Some(&place) = self.places.get(key)
            && self.saved[place].occasion == Occasion::Turn
        {
            self.saved[place].occasion = Occasion::Spare;
        }
    }

    fn touch(&mut self, place: usize, occasion: Occasion) {
        self.uses += 1;
        (self.saved[place].occasion, self.saved[place].last_use) = (occasion, self.uses);
    }
}
