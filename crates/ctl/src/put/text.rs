//! Byte order marks: a file that starts with one is read as the UTF-8 that it stands for.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// `input` without its mark. If it has none, its bytes pass unchanged.
pub fn decode<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    // The decoder waits for three bytes, which would hold back a first line that is shorter.
    let (mut input, mut start) = (BufReader::new(input), Vec::new());
    input.by_ref().take(2).read_until(b'\n', &mut start)?;
    let is_short_line = start.ends_with(b"\n");
    let input = Cursor::new(start).chain(input);
    if is_short_line {
        return Ok(Box::new(input));
    }
    Ok(Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)))
}
