//! The kinds of value in the config file. A number may be in quotes, and a word in any case.

use std::time::Duration;

use brokerd_units::{parse_duration, parse_size};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use crate::spelling::{nearest, shorten};

type Result<T> = std::result::Result<T, String>;

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Value {
    Text(String),
    Whole(u64),
    Negative(i64),
    Fraction(f64),
    Boolean(bool),
    List(Vec<Value>),
    Table(IgnoredAny),
}

/// Deserializes a value and converts it. The parser adds the value's position to an error.
pub fn read<'de, D: Deserializer<'de>, T>(
    input: D,
    convert: impl FnOnce(&Value) -> Result<T>,
) -> std::result::Result<T, D::Error> {
    convert(&Value::deserialize(input)?).map_err(serde::de::Error::custom)
}

/// Refuses text in which decoding has replaced bytes.
pub fn check_encoding(text: &str) -> Result<&str> {
    match text.contains(char::REPLACEMENT_CHARACTER) {
        true => Err("this line is not UTF-8; save the file as UTF-8".into()),
        false => Ok(text),
    }
}

impl Value {
    fn is_not(&self, what: &str) -> String {
        let found = match self {
            Self::Text(text) => format!("{:?}", shorten(text)),
            Self::Whole(number) => number.to_string(),
            Self::Negative(number) => number.to_string(),
            Self::Fraction(number) => format!("{number:?}"),
            Self::Boolean(truth) => truth.to_string(),
            Self::List(_) => "a list".into(),
            Self::Table(_) => "a table".into(),
        };
        format!("{found} is not {what}")
    }

    /// The items of a list. A lone value is a list of one.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn text(&self) -> Result<&str> {
        match self {
            Self::Text(text) => check_encoding(text),
            _ => Err(self.is_not("text in quotes")),
        }
    }

    /// Text or a number, as it would be given to a flag.
    pub fn scalar(&self, what: &str) -> Result<String> {
        match self {
            Self::Text(text) => Ok(check_encoding(text)?.trim().into()),
            Self::Whole(number) => Ok(number.to_string()),
            Self::Negative(number) => Ok(number.to_string()),
            Self::Fraction(number) => Ok(format!("{number:?}")),
            _ => Err(self.is_not(what)),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        match self {
            Self::Boolean(truth) => Ok(*truth),
            _ => Err(self.is_not("true or false, without quotes")),
        }
    }

    pub fn count<T: TryFrom<u64>>(&self) -> Result<T> {
        let what = "a whole number, such as 64";
        let count: u64 = self.scalar(what)?.parse().map_err(|_| self.is_not(what))?;
        count.try_into().map_err(|_| format!("{count} is too large; write less"))
    }

    pub fn size(&self) -> Result<u64> {
        parse_size(&shorten(&self.scalar("a size, such as \"64MiB\"")?))
    }

    pub fn duration(&self) -> Result<Duration> {
        parse_duration(&shorten(&self.scalar("a duration, such as \"30s\"")?))
    }

    /// The value that goes with one of a few words.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let word = self.text()?.trim().to_lowercase().replace('-', "_");
        let chosen = choices.iter().find(|(other, _)| *other == word);
        chosen.map(|&(_, value)| value).ok_or_else(|| {
            let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
            let (all, nearest) = (words.join(", "), nearest(&word, &words));
            self.is_not(&format!("one of {all}; did you mean {nearest:?}?"))
        })
    }

    /// `None` if the value is `word`, and otherwise what `convert` makes of it.
    pub fn unless<T>(&self, word: &str, convert: fn(&Self) -> Result<T>) -> Result<Option<T>> {
        let text = shorten(self.text().unwrap_or_default().trim()).to_lowercase();
        match strsim::damerau_levenshtein(&text, word) {
            0 => Ok(None),
            1 | 2 => convert(self)
                .map(Some)
                .map_err(|_| format!("{text:?} is not a value for it; did you mean {word:?}?")),
            _ => convert(self).map(Some),
        }
    }
}
