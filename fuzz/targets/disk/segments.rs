//! Writes segments as `docs/durability.md` describes them, with none of the daemon's code.

use libfuzzer_sys::arbitrary::{Result, Unstructured};

use brokerd_log::Folder;
use brokerd_log::simulated::Simulated;

pub fn make(input: &mut Unstructured<'_>) -> Result<Simulated> {
    let (mut folder, mut previous_len) = (Simulated::default(), 0);
    let last = input.int_in_range(1..=3)?;
    if input.arbitrary()? {
        let [first, last, len] =
            [1, last, 0].map(|usual| usual + input.arbitrary::<u8>().map_or(0, u64::from) / 128);
        folder.create(&format!("manifest-{first}-{last}-{}", len * 60)).unwrap();
    }
    for number in 1..=last {
        let (name, bytes) = (format!("{number:016}.log"), segment(number, previous_len, input)?);
        previous_len = bytes.len() as u64;
        folder.create(&name).unwrap();
        folder.write_at(&name, 0, &bytes).unwrap();
        folder.sync(&name).unwrap();
    }
    folder.sync_names().unwrap();
    Ok(folder)
}

fn segment(number: u64, previous_len: u64, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let salt: u32 = input.arbitrary::<u8>()?.into();
    let mut bytes = b"brokerdQ".to_vec();
    bytes.extend([input.int_in_range(1..=2)?, salt].map(u32::to_le_bytes).as_flattened());
    bytes.extend([number, previous_len].map(u64::to_le_bytes).as_flattened());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    loop {
        match input.int_in_range(0..=15)? {
            0 => return Ok(bytes),
            1 => bytes.extend(short(input)?),
            2 => bytes.truncate(input.int_in_range(0..=bytes.len())?),
            3 => {
                let start = input.int_in_range(0..=bytes.len())?;
                bytes[start..].iter_mut().zip(short(input)?).for_each(|(old, new)| *old = *new);
            }
            _ => {
                let body = body(input)?;
                let fields = [number, bytes.len() as u64, body.len() as u64].map(u64::to_le_bytes);
                bytes.extend(fields[2]);
                bytes.extend((crc32fast::hash(fields.as_flattened()) ^ salt).to_le_bytes());
                bytes.extend(body.iter().chain(&crc32fast::hash(&body).to_le_bytes()));
            }
        }
    }
}

/// Any bytes, or any values in the shape of a record.
fn body(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let kind = input.int_in_range(0..=6)?;
    let mut body = vec![kind];
    match kind {
        0 => body = short(input)?.into(),
        1 => {}
        2 => {
            body.extend(number(input)?);
            body.push(input.int_in_range(0..=3)?);
            body.extend(counted(&[b"jobs", b"jobs.dead"], input)?);
            body.extend(counted(SETTINGS, input)?);
        }
        4 | 5 => {
            for _ in 0..6 {
                body.extend(number(input)?);
            }
            body.extend(input.arbitrary::<[u8; 6]>()?);
            body.extend(counted(&[b"", b"\x81\xa1k\xa1v"], input)?);
            if kind == 4 {
                body.extend(short(input)?.repeat(input.int_in_range(1..=3)?));
            }
        }
        _ => body.extend(number(input)?),
    }
    Ok(body)
}

const SETTINGS: &[&[u8]] = &[
    b"\x80",
    b"\x81\xa5order\xa8priority",
    b"\x81\xa5order\xa7shuffle",
    b"\x82\xa9max_items\x01\xa9when_full\xabdrop_oldest",
    b"\x81\xacmax_attempts\x02",
];

fn short<'a>(input: &mut Unstructured<'a>) -> Result<&'a [u8]> {
    let len = input.arbitrary::<u8>()?;
    input.bytes(usize::from(len).min(input.len()))
}

/// Most are small, so that records speak of each other.
fn number(input: &mut Unstructured<'_>) -> Result<[u8; 8]> {
    match input.arbitrary::<u8>()? {
        0xf0.. => input.arbitrary(),
        small => Ok(u64::from(small % 4 + 1).to_le_bytes()),
    }
}

/// One of the `usual` values or any other, behind its length.
fn counted(usual: &[&[u8]], input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let bytes = match usual.get(input.int_in_range(0..=usual.len())?) {
        Some(bytes) => bytes,
        None => short(input)?,
    };
    Ok([&(bytes.len() as u32).to_le_bytes(), bytes].concat())
}
