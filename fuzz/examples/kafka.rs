#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| abreast_fuzz::kafka(input));
