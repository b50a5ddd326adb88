//! Sealed files: small files that are always replaced whole. The first line has the format version and a CRC32C, and
//! the rest is JSON.

use std::io::Write;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{IoContext, ignore_not_found};
use crate::{NEWEST_FORMAT, StorageError};

/// Returns the bytes of a sealed file. `format` is the oldest format whose readers understand all of `value`.
pub fn encode(format: u32, value: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec(value).expect("stored types have plain keys and no fallible fields");
    json.push(b'\n');
    let mut sealed = format!("abreast {format} {:08x}\n", checksum(format, &json)).into_bytes();
    sealed.append(&mut json);
    sealed
}

/// The checksum also covers the version, so that a flipped bit in the version is reported as damage and not as a newer
/// format.
fn checksum(version: u32, json: &[u8]) -> u32 {
    abreast_record::crc32c_append(abreast_record::crc32c(&version.to_be_bytes()), json)
}

/// Checks the bytes of a sealed file, and returns its value. `path` is only for errors.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<T, StorageError> {
    decode_with_format(bytes, path).map(|(_, value)| value)
}

fn decode_with_format<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<(u32, T), StorageError> {
    let corrupt = |detail: String| StorageError::Corrupt { path: path.to_owned(), detail };
    let (version, crc, json) =
        split_header(bytes).ok_or_else(|| corrupt("its first line is not an Abreast file header".into()))?;
    if checksum(version, json) != crc {
        return Err(corrupt("it does not match its checksum".into()));
    }
    if version > NEWEST_FORMAT {
        return Err(StorageError::NewerFormat { path: path.to_owned(), found: version });
    }
    Ok((version, serde_json::from_slice(json).map_err(|error| corrupt(error.to_string()))?))
}

/// Returns the format version, the checksum and the JSON.
fn split_header(bytes: &[u8]) -> Option<(u32, u32, &[u8])> {
    let (line, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n')?);
    let (version, crc) = str::from_utf8(line).ok()?.strip_prefix("abreast ")?.split_once(' ')?;
    Some((version.parse().ok()?, u32::from_str_radix(crc, 16).ok()?, &rest[1..]))
}

/// Reads a sealed file with blocking calls. Returns `None` if the file does not exist.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, StorageError> {
    Ok(load_with_format(path)?.map(|(_, value)| value))
}

/// Like [`load`], and also returns the format that the file was written in.
pub fn load_with_format<T: DeserializeOwned>(path: &Path) -> Result<Option<(u32, T)>, StorageError> {
    ignore_not_found(std::fs::read(path).context("read", path))?
        .map(|bytes| decode_with_format(&bytes, path))
        .transpose()
}

/// Replaces a sealed file atomically and durably, with blocking calls.
pub fn save(path: &Path, format: u32, value: &impl Serialize) -> Result<(), StorageError> {
    replace(path, &encode(format, value))
}

/// Replaces any file atomically and durably, with blocking calls.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<(), StorageError> {
    let temporary = path.with_extension("new");
    let mut file = std::fs::File::create(&temporary).context("create", &temporary)?;
    file.write_all(bytes).inspect_err(|_| drop(std::fs::remove_file(&temporary))).context("write", &temporary)?;
    file.sync_data().context("sync", &temporary)?;
    std::fs::rename(&temporary, path).context("replace", path)?;
    sync_parent(path)
}

/// Makes the creation or removal of `path` durable.
pub fn sync_parent(path: &Path) -> Result<(), StorageError> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::File::open(parent).and_then(|directory| directory.sync_all()).context("sync", parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_never_changes_the_value() {
        let good = encode(1, &vec![1u32, 2, 3]);
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            match decode::<Vec<u32>>(&bad, Path::new("f")) {
                Ok(value) => assert_eq!(value, [1, 2, 3]),
                Err(error) => assert!(matches!(error, StorageError::Corrupt { .. }), "{error}"),
            }
        }
    }

    #[test]
    fn a_newer_format_is_named() {
        let newer = format!("abreast 9 {:08x}\n{{}}", checksum(9, b"{}"));
        let result = decode::<u32>(newer.as_bytes(), Path::new("f"));
        assert!(matches!(result, Err(StorageError::NewerFormat { found: 9, .. })));
    }
}
