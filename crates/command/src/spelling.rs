//! Quoting what the user wrote, and suggesting what was meant.

/// How much of a line or a value an error quotes.
const QUOTED_CHARS: usize = 80;

pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// The one of `words` that is spelled most like `word`.
pub fn nearest<'w>(word: &str, words: &[&'w str]) -> &'w str {
    let word = shorten(word).to_lowercase();
    let likeness = |other: &str| strsim::normalized_damerau_levenshtein(&word, other);
    words.iter().copied().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or("")
}
