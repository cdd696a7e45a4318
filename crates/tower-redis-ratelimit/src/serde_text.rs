//! Settings as serde sees them: the text that people type.

use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Algorithm, FailurePolicy, Quota, Quotas};

macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
            }
        }
    )*};
}

as_text!(Algorithm, FailurePolicy, Quota);

impl Serialize for Quotas {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Reads a list of quotas, or one text that separates them with commas, as a variable would.
impl<'de> Deserialize<'de> for Quotas {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(QuotasVisitor)
    }
}

struct QuotasVisitor;

impl<'de> Visitor<'de> for QuotasVisitor {
    type Value = Quotas;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"quotas such as ["10/s", "100/min"], or "unlimited""#)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Quotas, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Quotas, A::Error> {
        let (mut quotas, mut unlimited) = (Vec::new(), false);
        while let Some(item) = items.next_element::<Quotas>()? {
            unlimited |= item.as_slice().is_empty();
            quotas.extend_from_slice(item.as_slice());
        }
        match (unlimited, quotas.is_empty()) {
            (true, true) => Ok(Quotas::unlimited()),
            (true, false) => Err(A::Error::custom("write either `unlimited` or quotas, not both")),
            (false, _) => Quotas::new(quotas).map_err(A::Error::custom),
        }
    }
}
