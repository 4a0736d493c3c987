//! Finds an entry in a zip archive as PyTorch writes it: in one folder, and never compressed.

const DIRECTORY_END: &[u8] = b"PK\x05\x06";
const DIRECTORY_ENTRY: &[u8] = b"PK\x01\x02";
const DIRECTORY_END_BYTES: usize = 22;
const DIRECTORY_ENTRY_BYTES: usize = 46;
const LOCAL_HEADER_BYTES: usize = 30;

/// `name` is the entry's path within that folder.
pub fn entry<'a>(file: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let end = file.get(file.len().checked_sub(DIRECTORY_END_BYTES)?..).filter(|end| end.starts_with(DIRECTORY_END))?;
    let mut entry = file.get(number(end, 16, 4)?..)?;
    while entry.starts_with(DIRECTORY_ENTRY) {
        let [name_bytes, extra_bytes, comment_bytes] = [28, 30, 32].map(|place| number(entry, place, 2));
        let (path, rest) = entry.get(DIRECTORY_ENTRY_BYTES..)?.split_at_checked(name_bytes?)?;
        let is_stored = number(entry, 10, 2)? == 0;
        if is_stored && path.splitn(2, |&byte| byte == b'/').nth(1) == Some(name.as_bytes()) {
            let local = file.get(number(entry, 42, 4)?..)?;
            let start = LOCAL_HEADER_BYTES + number(local, 26, 2)? + number(local, 28, 2)?;
            return local.get(start..)?.get(..number(entry, 24, 4)?);
        }
        entry = rest.get(extra_bytes? + comment_bytes?..)?;
    }
    None
}

/// Little-endian.
pub(super) fn number(bytes: &[u8], place: usize, length: usize) -> Option<usize> {
    Some(bytes.get(place..place + length)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}
