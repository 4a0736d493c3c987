//! Text that must not be shown.

use std::{convert::Infallible, fmt, str::FromStr};

use aws_lc_rs::{constant_time, digest};

/// A key or a password. It has no `Display`, and its `Debug` hides it.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Without the white space that a shell or an editor leaves around it.
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_owned())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// It cannot fail, since a parser of flags would print the value that it refused.
impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::new(text))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// A digest of a secret. The time that `==` takes tells nothing of either secret, not even its length.
#[derive(Clone)]
pub struct Fingerprint(digest::Digest);

impl Fingerprint {
    pub fn of(secret: &[u8]) -> Self {
        Self(digest::digest(&digest::SHA256, secret))
    }
}

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        constant_time::verify_slices_are_equal(self.0.as_ref(), other.0.as_ref()).is_ok()
    }
}
