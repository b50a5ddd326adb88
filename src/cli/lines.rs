//! Splits input into lines as it arrives.

use std::io::{self, Read};

use bytes::{Bytes, BytesMut};
use tokio::sync::mpsc;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const READ_LEN: usize = 256 << 10;

/// Reads `input` on a separate thread, and sends the complete lines of each read. Unless `verbatim` is set, a byte
/// order mark at the start and a CR before an LF are dropped. Reading fails at a line that is longer than `max_line_len`.
pub(super) fn read_lines(
    mut input: impl Read + Send + 'static,
    verbatim: bool,
    max_line_len: usize,
) -> mpsc::Receiver<io::Result<Vec<Bytes>>> {
    let (sender, receiver) = mpsc::channel(2);
    std::thread::spawn(move || {
        let mut splitter = Splitter { pending: BytesMut::new(), verbatim, at_start: true };
        let mut buffer = vec![0; READ_LEN];
        loop {
            let lines = match input.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) => {
                    let last = splitter.check_line_ends().map(|()| splitter.finish().into_iter().collect());
                    return drop(sender.blocking_send(last));
                }
                _ if splitter.pending.len() > max_line_len => {
                    splitter.check_line_ends().and(Err(io::Error::other(format!(
                        "MessageTooLarge: the line is longer than {max_line_len} bytes, the most that any topic takes"
                    ))))
                }
                read => read.map(|count| splitter.feed(&buffer[..count])),
            };
            let failed = lines.is_err();
            if sender.blocking_send(lines).is_err() || failed {
                return;
            }
        }
    });
    receiver
}

/// Buffers an incomplete line between reads. Call `feed` for each read, and `finish` at the end of the input.
struct Splitter {
    pending: BytesMut,
    verbatim: bool,
    at_start: bool,
}

impl Splitter {
    fn feed(&mut self, bytes: &[u8]) -> Vec<Bytes> {
        let ends = memchr::memchr_iter(b'\n', bytes);
        let mut lines = Vec::new();
        let mut taken = 0;
        let buffered_len = self.pending.len();
        self.pending.extend_from_slice(bytes);
        for end in ends.map(|index| buffered_len + index + 1) {
            let mut line = self.pending.split_to(end - std::mem::replace(&mut taken, end));
            line.truncate(line.len() - if !self.verbatim && line.ends_with(b"\r\n") { 2 } else { 1 });
            lines.push(self.strip_byte_order_mark(line.freeze()));
        }
        lines
    }

    /// Fails if the input so far has CR and no LF. It may be text with CR line ends or one binary record, and only the
    /// user knows which.
    fn check_line_ends(&self) -> io::Result<()> {
        if self.verbatim || !self.at_start || !self.pending.contains(&b'\r') {
            return Ok(());
        }
        Err(io::Error::other(
            "the input has CR line ends, and each record must end with LF or CRLF; convert it with `tr '\\r' '\\n'`, or \
             add --verbatim to send it as one record",
        ))
    }

    /// Returns the last line, if the input did not end with a newline.
    fn finish(mut self) -> Option<Bytes> {
        let rest = self.pending.split().freeze();
        Some(self.strip_byte_order_mark(rest)).filter(|line| !line.is_empty())
    }

    fn strip_byte_order_mark(&mut self, line: Bytes) -> Bytes {
        let has_mark = std::mem::take(&mut self.at_start) && !self.verbatim && line.starts_with(BYTE_ORDER_MARK);
        if has_mark { line.slice(BYTE_ORDER_MARK.len()..) } else { line }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(input: &[u8], chunk_len: usize, verbatim: bool) -> Vec<Bytes> {
        let mut splitter = Splitter { pending: BytesMut::new(), verbatim, at_start: true };
        let lines: Vec<_> = input.chunks(chunk_len).flat_map(|chunk| splitter.feed(chunk)).collect();
        lines.into_iter().chain(splitter.finish()).collect()
    }

    #[test]
    fn lines_do_not_depend_on_how_the_input_arrives() {
        let input = b"\xef\xbb\xbfa\r\n\r\n\xef\xbb\xbfb\rc\n\n\xff";
        for chunk_len in 1..=input.len() {
            assert_eq!(split(input, chunk_len, false), [&b"a"[..], b"", b"\xef\xbb\xbfb\rc", b"", b"\xff"]);
            assert_eq!(split(input, chunk_len, true).join(&b'\n'), input);
        }
    }
}
