//! Black-box tests of the flotilla binary.
