//! A serde deserializer over parsed TOML that knows each value's line and key.

use std::fmt::Display;

use serde::de::value::MapAccessDeserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer, Visitor,
};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Place;
use super::document::Document;
use super::error::Error;
use super::keys::{folded, spelled};
use super::wrappers::LOCATED;

/// One value of the file.
#[derive(Clone)]
pub struct Node<'a> {
    document: &'a Document<'a>,
    /// Dotted, from the top of the file.
    key: String,
    offset: usize,
    value: &'a DeValue<'a>,
}

impl<'a> Node<'a> {
    /// The entries of the table at `key`, in the file's order.
    pub fn entries(
        document: &'a Document<'a>,
        key: &str,
        table: &'a DeTable<'a>,
    ) -> Vec<(&'a str, Self)> {
        let entries = table.iter().map(|(name, value)| {
            let (offset, name): (_, &str) = (name.span().start, name.get_ref());
            let key = if key.is_empty() { name.to_owned() } else { format!("{key}.{name}") };
            (name, Self { document, key, offset, value: value.get_ref() })
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|(_, node)| node.offset);
        entries
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.give(std::marker::PhantomData)
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::new(message).at(|| self.place())
    }

    fn place(&self) -> Place {
        Place::new(self.document.name, self.document.line(self.offset), &self.key)
    }

    /// Every value is read through here, so that every error has a place.
    fn give<'de, S: DeserializeSeed<'de>>(&self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.clone()).map_err(|error| error.at(|| self.place()))
    }

    fn item(&self, item: &'a Spanned<DeValue<'a>>) -> Self {
        Self { offset: item.span().start, value: item.get_ref(), ..self.clone() }
    }

    fn table(&self, table: &'a DeTable<'a>, keys: Option<&'static [&'static str]>) -> Table<'a> {
        let entries = Self::entries(self.document, &self.key, table).into_iter();
        Table { entries, keys, seen: Vec::new(), value: None }
    }

    /// A single value as text.
    fn text(&self) -> Result<Option<String>, Error> {
        Ok(match self.value {
            DeValue::String(text) if text.contains('\u{fffd}') => {
                return Err(Error::new("the text is not UTF-8 (save the file as UTF-8)"));
            }
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Integer(number) => Some(number.to_string()),
            DeValue::Float(number) => Some(number.to_string()),
            DeValue::Boolean(value) => Some(value.to_string()),
            DeValue::Datetime(time) => Some(time.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => None,
        })
    }

    fn number<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some(text) = self.value.as_str().map(str::trim) else {
            return self.deserialize_any(visitor);
        };
        match (text.parse(), text.parse()) {
            (Ok(whole), _) => visitor.visit_i64(whole),
            (_, Ok(fraction)) => visitor.visit_f64(fraction),
            _ => visitor.visit_str(text),
        }
    }
}

macro_rules! forward {
    ($target:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Node<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            DeValue::Integer(number) => visitor.visit_i64(
                i64::from_str_radix(number.as_str(), number.radix())
                    .map_err(|_| Error::new("the number is too large (keep it below 2^63)"))?,
            ),
            DeValue::Float(number) => {
                visitor.visit_f64(number.as_str().parse().map_err(Error::new)?)
            }
            DeValue::Boolean(value) => visitor.visit_bool(*value),
            DeValue::String(_) | DeValue::Datetime(_) => self.deserialize_string(visitor),
            DeValue::Array(_) => self.deserialize_seq(visitor),
            DeValue::Table(table) => visitor.visit_map(self.table(table, None)),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.text()?.as_deref().map(folded).as_deref() {
            Some("true" | "yes" | "on" | "1") => visitor.visit_bool(true),
            Some("false" | "no" | "off" | "0") => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.text()? {
            Some(text) => visitor.visit_string(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = match self.value {
            DeValue::Array(items) => items.iter().map(|item| self.item(item)).collect(),
            _ => vec![self],
        };
        visitor.visit_seq(List { place: None, items: items.into_iter() })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == LOCATED {
            visitor.visit_seq(List { place: Some(self.place()), items: vec![self].into_iter() })
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.value {
            DeValue::Table(table) => visitor.visit_map(self.table(table, Some(keys))),
            // serde would take a list for the fields in order.
            DeValue::Array(_) => Err(Error::invalid_type(de::Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if let DeValue::Table(table) = self.value {
            return visitor.visit_enum(MapAccessDeserializer::new(self.table(table, Some(names))));
        }
        let word = self.text()?.unwrap_or_else(|| "[...]".to_owned());
        let name = spelled(&word, names).ok_or_else(|| Error::unknown_variant(&word, names))?;
        visitor.visit_enum(name.into_deserializer())
    }

    forward!(deserialize_string: deserialize_str deserialize_char);
    forward!(number: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    forward!(number: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    forward!(number: deserialize_f32 deserialize_f64);
    serde::forward_to_deserialize_any! {
        bytes byte_buf unit unit_struct tuple tuple_struct map identifier ignored_any
    }
}

struct List<'a> {
    /// Comes before the items, for `Located`.
    place: Option<Place>,
    items: std::vec::IntoIter<Node<'a>>,
}

impl<'de> de::SeqAccess<'de> for List<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        match self.place.take() {
            Some(place) => seed.deserialize(place.0.into_deserializer()).map(Some),
            None => self.items.next().map(|node| node.give(seed)).transpose(),
        }
    }
}

struct Table<'a> {
    entries: std::vec::IntoIter<(&'a str, Node<'a>)>,
    /// A struct's keys. A map's are the user's own, and keep their letter case.
    keys: Option<&'static [&'static str]>,
    seen: Vec<&'static str>,
    value: Option<Node<'a>>,
}

impl<'de> de::MapAccess<'de> for Table<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some((mut key, node)) = self.entries.next() else { return Ok(None) };
        let node = self.value.insert(node);
        if let Some(keys) = self.keys {
            let known =
                spelled(key, keys).ok_or_else(|| node.error(Error::unknown_field(key, keys)))?;
            if self.seen.contains(&known) {
                return Err(node.error(Error::duplicate_field(known)));
            }
            self.seen.push(known);
            key = known;
        }
        let key = seed.deserialize(key.into_deserializer());
        key.map(Some).map_err(|error: Error| error.at(|| node.place()))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.take().ok_or_else(|| Error::new("a value has no key"))?.give(seed)
    }
}
