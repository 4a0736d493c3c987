//! The store that holds membership, and channels between roles.
