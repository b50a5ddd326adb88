//! CRC-32C. The `crc-fast` crate uses vector instructions, which on long input are several times as fast as the CPU's
//! CRC instruction.

use crc_fast::{CrcAlgorithm, Digest};

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Extends a CRC: `before` is the CRC of some earlier bytes, and the result is the CRC of those bytes followed by
/// `bytes`.
pub fn crc32c_append(before: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!before).into());
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_value_is_the_same_however_the_input_is_split() {
        for split in 0..=9 {
            let (first, second) = b"123456789".split_at(split);
            assert_eq!(crc32c_append(crc32c(first), second), 0xe306_9283);
        }
    }
}
