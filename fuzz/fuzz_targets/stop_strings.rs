//! Stop strings are found in a stream where a plain search finds them.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| flotilla_router::fuzzing::check_stop_strings(data));
