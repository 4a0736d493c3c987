//! The masks for a sequence's next token, and for the one after each of its draft tokens.

use std::sync::{Arc, OnceLock};

use super::Guide;

pub struct Outlook {
    pub guide: Arc<Guide>,
    drafts: Vec<u32>,
    masks: OnceLock<Vec<Vec<u32>>>,
}

impl Outlook {
    /// Starts on the masks beside the device's thread.
    pub fn start(guide: Arc<Guide>, drafts: &[u32]) -> Arc<Self> {
        let outlook = Arc::new(Self { guide, drafts: drafts.to_vec(), masks: OnceLock::new() });
        if !drafts.is_empty() {
            let wanted = Arc::downgrade(&outlook);
            outlook.guide.spawn(move || {
                if let Some(outlook) = wanted.upgrade() {
                    outlook.masks();
                }
            });
        }
        outlook
    }

    /// They end where the grammar does, or at a draft token that it forbids. Unless another thread is at it, this one
    /// computes them.
    pub fn masks(&self) -> &[Vec<u32>] {
        self.masks.get_or_init(|| self.guide.masks_along(&self.drafts))
    }
}
