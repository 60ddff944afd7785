//! How notes and the job log name a message.

use std::fmt::{self, Display};

use brokerd_client::Claim;
use serde::Serialize;

use crate::put::FILENAME_HEADER;

/// Enough for most paths and URLs, which differ at their ends.
const PREVIEW_BYTES: usize = 200;

#[derive(Serialize)]
pub struct Label {
    id: String,
    filename: Option<String>,
    preview: String,
}

impl Label {
    pub fn of(claim: &Claim) -> Self {
        // A copy, since others can write to the arena while its text is being checked.
        let start = claim[..claim.len().min(PREVIEW_BYTES)].to_vec();
        let mut preview = String::from_utf8_lossy(&start).into_owned();
        if claim.len() > PREVIEW_BYTES {
            // The last character may have been cut.
            preview.pop();
            preview.push('…');
        }
        let filename = claim.header(FILENAME_HEADER).map(Into::into);
        Self { id: claim.id().to_string(), filename, preview }
    }
}

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.filename {
            Some(filename) => write!(f, "message {} (file {filename:?})", self.id),
            None => write!(f, "message {} ({:?})", self.id, self.preview),
        }
    }
}
