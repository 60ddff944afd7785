//! Words a mistake in the config file: its line, its key and the way out.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::schema::{NAMESPACE, QUEUE, QUOTA, SECTIONS, TOP};
use crate::spelling::{nearest, shorten};

pub struct Mistake {
    /// The byte at which the key or the value begins.
    at: usize,
    message: String,
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        Self { at: error.span().map_or(0, |span| span.start), message: error.message().into() }
    }
}

impl Mistake {
    /// A mistake in the table with this name. If `message` begins with one of that table's keys,
    /// it is reported at that key.
    pub fn in_table(name: &Spanned<String>, message: impl ToString) -> Self {
        Self { at: name.span().start, message: message.to_string() }
    }

    /// `text` is that of the file at `path`.
    pub fn explain(self, path: &Path, text: &str) -> String {
        let Self { at, message } = match DeTable::parse(text) {
            Ok(document) => self.name_key(document.get_ref(), text),
            Err(_) => self.quote_line(text),
        };
        let line = 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
        format!("{path:?}, line {line}: {message}")
    }

    /// For a file that is not TOML.
    fn quote_line(self, text: &str) -> Self {
        let at = self.at.min(text.len().saturating_sub(1));
        let start = text.bytes().take(at).rposition(|byte| byte == b'\n').map_or(0, |end| end + 1);
        let line = text[start..].lines().next().unwrap_or_default();
        let code = line.split('#').next().unwrap_or_default();
        let advice = match code.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            _ if text.contains('\0') => "; save the file as UTF-8".into(),
            _ if code.contains(['“', '”', '‘', '’']) => "; use straight quotes".into(),
            _ if code.contains('\u{a0}') => "; replace the no-break space by a plain one".into(),
            _ if self.message.contains("duplicate") => "; keep one of the two".into(),
            Some((_, "True" | "TRUE" | "False" | "FALSE")) => "; write it in lower case".into(),
            Some((key, value)) if !value.is_empty() && !value.contains(['"', '\'', '[', '{']) => {
                format!("; write {} = {:?}", shorten(key).escape_debug(), shorten(value))
            }
            _ => String::new(),
        };
        Self { at, message: format!("{:?} is not TOML: {}{advice}", shorten(line), self.message) }
    }

    /// For a file that is TOML. Serde's own errors are put in a user's terms.
    fn name_key(self, document: &DeTable<'_>, text: &str) -> Self {
        let Self { mut at, message } = self;
        let Some(Entry { mut key, value, depth }) = Entry::at(at, document, 1) else {
            return Self { at, message };
        };
        if message.starts_with("unknown field") {
            let advice = advise(key, value.get_ref().is_table(), depth);
            return Self { at, message: format!("unknown key {:?}; {advice}", shorten(key)) };
        }
        let mut inner_keys = value.get_ref().as_table().into_iter().flat_map(DeTable::keys);
        if let Some(inner) = inner_keys.find(|inner| message.starts_with(&format!("{inner} "))) {
            (key, at) = (inner.get_ref(), inner.span().start);
        }
        let message = match message.rsplit_once(", expected ") {
            Some((found, wanted)) if found.starts_with("invalid type") => match value.get_ref() {
                DeValue::Array(_) => format!("a list is not {wanted}"),
                DeValue::String(text) => format!("{:?} is not {wanted}", shorten(text)),
                _ => format!("{} is not {wanted}", shorten(&text[value.span()])),
            },
            _ => message,
        };
        Self { at, message: format!("{}: {message}", shorten(key).escape_debug()) }
    }
}

/// A key and its value.
struct Entry<'d> {
    key: &'d str,
    value: &'d Spanned<DeValue<'d>>,
    /// How many keys lead to it: 3 for `namespaces.a.users`.
    depth: usize,
}

impl<'d> Entry<'d> {
    /// The entry whose key or value begins at the byte `at`.
    fn at(at: usize, table: &'d DeTable<'d>, depth: usize) -> Option<Self> {
        table.iter().find_map(|(key, value)| {
            if key.span().start == at || value.span().start == at {
                return Some(Self { key: key.get_ref(), value, depth });
            }
            Self::at(at, value.get_ref().as_table()?, depth + 1)
        })
    }
}

/// What to do about an unknown key.
fn advise(key: &str, is_table: bool, depth: usize) -> String {
    let section = match depth {
        1 => TOP,
        3 => NAMESPACE,
        4 => QUOTA,
        _ if is_table && !NAMESPACE.keys.contains(&key) => {
            return "a name with a dot needs quotes, as in queues.\"a.b\"".into();
        }
        _ => QUEUE,
    };
    match SECTIONS.iter().find(|other| other.keys.contains(&key)) {
        Some(other) => format!("it belongs {}", other.place),
        None => format!("did you mean {:?}?", nearest(key, section.keys)),
    }
}
