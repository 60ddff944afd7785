//! TOML values that know their place in the file, so that every complaint has a line.

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use brokerd_units::{parse_duration, parse_size};

/// How much of a line or a value a complaint quotes.
const QUOTED_CHARS: usize = 80;

/// What is wrong, and at which byte of the text.
pub(super) struct Fault {
    at: usize,
    message: String,
}

pub(super) type Result<T> = std::result::Result<T, Fault>;

/// Parses `text`, which came from `path`, and has `visit` read its outermost table.
pub(super) fn read(
    path: &Path,
    text: &str,
    visit: impl FnOnce(Entry<'_>) -> Result<()>,
) -> std::result::Result<(), String> {
    let parsed = DeTable::parse(text).map_err(|error| syntax_fault(text, &error));
    let visited = parsed.and_then(|table| {
        let value = &DeValue::Table(table.into_inner());
        visit(Entry { key: "", key_at: 0, value, span: 0..0, text })
    });
    visited.map_err(|Fault { at, message }| {
        let line = 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
        format!("{path:?}, line {line}: {message}")
    })
}

fn syntax_fault(text: &str, error: &toml::de::Error) -> Fault {
    let at = error.span().map_or(0, |span| span.start).min(text.len().saturating_sub(1));
    let start = text.bytes().take(at).rposition(|byte| byte == b'\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let code = line.split('#').next().unwrap_or_default();
    let advice = match code.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        _ if code.contains(['“', '”', '‘', '’']) => "; use straight quotes".into(),
        _ if code.contains('\u{a0}') => "; replace the no-break space by a plain one".into(),
        _ if error.message().contains("duplicate") => "; keep one of the two".into(),
        Some((_, "True" | "TRUE" | "False" | "FALSE")) => "; write it in lower case".into(),
        Some((key, value)) if !value.is_empty() && !value.contains(['"', '\'', '[', '{']) => {
            format!("; write {} = {:?}", shorten(key).escape_debug(), shorten(value))
        }
        _ => String::new(),
    };
    Fault { at, message: format!("{:?} is not TOML: {}{advice}", shorten(line), error.message()) }
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// The one of `words` that is spelled most like `word`.
pub(super) fn nearest<'w>(word: &str, words: &[&'w str]) -> &'w str {
    let word = shorten(word).to_lowercase();
    let likeness = |other: &str| strsim::normalized_damerau_levenshtein(&word, other);
    words.iter().copied().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or("")
}

/// A key with its value, or one item of the key's list.
#[derive(Clone)]
pub(super) struct Entry<'d> {
    pub key: &'d str,
    key_at: usize,
    value: &'d DeValue<'d>,
    span: Range<usize>,
    text: &'d str,
}

impl<'d> Entry<'d> {
    /// A complaint about the value.
    pub fn fault(&self, message: impl Display) -> Fault {
        let key = shorten(self.key);
        Fault { at: self.span.start, message: format!("{}: {message}", key.escape_debug()) }
    }

    /// A complaint about the key.
    pub fn unknown(&self, advice: impl Display) -> Fault {
        Fault { at: self.key_at, message: format!("unknown key {:?}; {advice}", shorten(self.key)) }
    }

    fn expected(&self, what: &str) -> Fault {
        let found = match self.value {
            DeValue::Table(_) => "a table".into(),
            DeValue::Array(_) => "a list".into(),
            DeValue::String(text) => format!("{:?}", shorten(text)),
            _ => shorten(&self.text[self.span.clone()]),
        };
        self.fault(format!("{found} is not {what}"))
    }

    fn with(&self, value: &'d Spanned<DeValue<'d>>) -> Self {
        Self { value: value.get_ref(), span: value.span(), ..*self }
    }

    /// The entries of a table, in the file's order.
    pub fn entries(&self) -> Result<Vec<Self>> {
        let table = self.value.as_table().ok_or_else(|| {
            self.expected("a table; give it a [heading] of its own, with its keys below")
        })?;
        let mut entries = Vec::new();
        for (key, value) in table {
            let entry = Self { key: key.get_ref(), key_at: key.span().start, ..self.with(value) };
            entry.check_encoding(entry.key)?;
            entries.push(entry);
        }
        entries.sort_by_key(|entry| entry.key_at);
        Ok(entries)
    }

    /// The items of a list. A lone value is a list of one.
    pub fn items(&self) -> Vec<Self> {
        match self.value {
            DeValue::Array(items) => items.iter().map(|item| self.with(item)).collect(),
            _ => vec![self.clone()],
        }
    }

    fn check_encoding(&self, text: &str) -> Result<()> {
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.fault("this line is not UTF-8; save the file as UTF-8"));
        }
        Ok(())
    }

    pub fn text(&self) -> Result<&'d str> {
        let text = self.value.as_str().ok_or_else(|| self.expected("text in quotes"))?;
        self.check_encoding(text).map(|()| text)
    }

    /// A string or a number, as the text that a flag would have.
    pub fn scalar(&self, what: &str) -> Result<String> {
        match self.value {
            DeValue::String(_) => self.text().map(|text| text.trim().into()),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map(|number| number.to_string())
                .map_err(|_| self.expected(what)),
            DeValue::Float(number) => Ok(number.as_str().into()),
            _ => Err(self.expected(what)),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false, without quotes"))
    }

    pub fn count<T: TryFrom<u64>>(&self) -> Result<T> {
        let what = "a whole number, such as 64";
        let count: u64 = self.scalar(what)?.parse().map_err(|_| self.expected(what))?;
        count.try_into().map_err(|_| self.fault(format!("{count} is too large; write less")))
    }

    pub fn size(&self) -> Result<u64> {
        let text = self.scalar("a size, such as \"64MiB\"")?;
        parse_size(&shorten(&text)).map_err(|cause| self.fault(cause))
    }

    pub fn duration(&self) -> Result<Duration> {
        let text = self.scalar("a duration, such as \"30s\"")?;
        parse_duration(&shorten(&text)).map_err(|cause| self.fault(cause))
    }

    /// The value that goes with one of a few words.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let word = self.text()?.trim().to_lowercase().replace('-', "_");
        let chosen = choices.iter().find(|(other, _)| *other == word);
        chosen.map(|&(_, value)| value).ok_or_else(|| {
            let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
            let (all, nearest) = (words.join(", "), nearest(&word, &words));
            self.expected(&format!("one of {all}; did you mean {nearest:?}?"))
        })
    }

    /// `None` if the value is `word`, and otherwise what `read` makes of it.
    pub fn unless<T>(&self, word: &str, read: impl Fn(&Self) -> Result<T>) -> Result<Option<T>> {
        let text = shorten(self.value.as_str().unwrap_or_default().trim()).to_lowercase();
        match strsim::damerau_levenshtein(&text, word) {
            0 => Ok(None),
            1 | 2 => read(self).map(Some).map_err(|_| {
                self.fault(format!("{text:?} is not a value for it; did you mean {word:?}?"))
            }),
            _ => read(self).map(Some),
        }
    }
}
