//! Tool calls and reasoning read the same however an answer is cut into pieces.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| flotilla_router::check_any_split(data));
