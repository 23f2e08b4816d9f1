//! The sets and maps of nf_tables. No packet adds to one, and no element expires.

use super::expression::{REGISTERS, Verdict};
use super::ruleset::Table;
use crate::base::Charge;
use crate::prelude::*;
use abi::netfilter::expression::{DATA_VALUE, DATA_VERDICT};
use abi::netfilter::set::*;
use abi::netlink::{Attributes, Message};
use std::collections::BTreeMap;

/// `NFT_USERDATA_MAXLEN`
const MAX_USER_DATA: usize = 256;

#[derive(Clone)]
pub struct Set {
    pub name: String,
    pub flags: u32,
    pub key_length: usize,
    /// `None` unless it is a map.
    pub values: Option<Values>,
    /// The attributes that only nft reads, such as the type of its keys.
    pub description: Arc<[u8]>,
    pub elements: Arc<BTreeMap<Key, Element>>,
    pub _charge: Arc<Charge>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Values {
    Verdicts,
    /// With their length.
    Bytes(usize),
}

/// An interval is two elements: its start, and the key just past it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    bytes: Vec<u8>,
    /// So one interval's end sorts before the start of the next.
    is_start: bool,
}

#[derive(Clone)]
pub struct Element {
    pub value: Option<Value>,
    user_data: Vec<u8>,
    _charge: Arc<Charge>,
}

#[derive(Clone)]
pub enum Value {
    Verdict(Verdict),
    Bytes(Vec<u8>),
}

impl Set {
    pub fn parse(name: String, attributes: Attributes<'_>, charge: Charge) -> SysResult<Self> {
        let flags = attributes.be32(FLAGS).unwrap_or(0);
        if flags & !(FLAG_ANONYMOUS | FLAG_CONSTANT | FLAG_INTERVAL | FLAG_MAP) != 0
            || attributes.get(EXPRESSION).or(attributes.get(EXPRESSIONS)).is_some()
        {
            return Err(unsupported(
                "a set of nf_tables with timeouts, counters or intervals of several fields",
                EOPNOTSUPP,
            ));
        }
        let length = |kind| {
            let length = attributes.be32(kind).map(|length| length as usize);
            length.filter(|length| (1..=REGISTERS).contains(length)).or_errno(EINVAL)
        };
        let values = match attributes.be32(DATA_TYPE) {
            _ if flags & FLAG_MAP == 0 => None,
            Some(TYPE_VERDICT) => Some(Values::Verdicts),
            _ => Some(Values::Bytes(length(DATA_LENGTH)?)),
        };
        let mut description = Message::nest();
        for kind in [KEY_TYPE, DATA_TYPE, DATA_LENGTH, POLICY, DESCRIPTION, USER_DATA] {
            let value = attributes
                .get(kind)
                .map(|it| Some(it).filter(|it| it.len() <= MAX_USER_DATA).or_errno(ERANGE));
            description =
                value.transpose()?.into_iter().fold(description, |nest, value| nest.with(kind, value));
        }
        let (key_length, description) = (length(KEY_LENGTH)?, description.body.into());
        Ok(Self {
            name,
            flags,
            key_length,
            values,
            description,
            elements: Arc::default(),
            _charge: charge.into(),
        })
    }

    /// How many elements it was made for.
    pub fn size(&self) -> Option<usize> {
        let size = Attributes(&self.description).nested(DESCRIPTION)?.be32(DESCRIPTION_SIZE)?;
        Some(size as usize).filter(|size| *size > 0 && self.flags & FLAG_INTERVAL == 0)
    }

    pub fn find(&self, key: &[u8]) -> Option<&Element> {
        let key = Key { bytes: key.into(), is_start: true };
        if self.flags & FLAG_INTERVAL == 0 {
            return self.elements.get(&key);
        }
        self.elements.range(..=key).next_back().filter(|(key, _)| key.is_start).map(|(_, element)| element)
    }

    /// The chain that each of its jumps and gotos leads to.
    pub fn targets(&self) -> impl Iterator<Item = u64> {
        self.elements.values().filter_map(|element| match element.value {
            Some(Value::Verdict(verdict)) => verdict.target(),
            _ => None,
        })
    }

    pub fn parse_key(&self, element: Attributes<'_>) -> SysResult<Key> {
        let bytes = element.nested(ELEMENT_KEY).and_then(|key| key.get(DATA_VALUE));
        let is_start = match element.be32(ELEMENT_FLAGS).unwrap_or(0) {
            0 => true,
            ELEMENT_INTERVAL_END if self.flags & FLAG_INTERVAL != 0 => false,
            _ => return err(EINVAL),
        };
        Ok(Key {
            bytes: bytes.filter(|bytes| bytes.len() == self.key_length).or_errno(EINVAL)?.into(),
            is_start,
        })
    }

    pub fn parse_element(
        &self,
        table: &Table,
        element: Attributes<'_>,
        charge: Charge,
    ) -> SysResult<(Key, Element)> {
        if element
            .into_iter()
            .any(|(kind, _)| ![ELEMENT_KEY, ELEMENT_DATA, ELEMENT_FLAGS, ELEMENT_USER_DATA].contains(&kind))
        {
            return Err(unsupported("an attribute of a set's element", EOPNOTSUPP));
        }
        let (key, data) = (self.parse_key(element)?, element.nested(ELEMENT_DATA).unwrap_or_default());
        let value =
            match (self.values.filter(|_| key.is_start), data.get(DATA_VALUE), data.nested(DATA_VERDICT)) {
                (None, None, None) => None,
                (Some(Values::Bytes(length)), Some(bytes), _) if bytes.len() == length => {
                    Some(Value::Bytes(bytes.into()))
                }
                (Some(Values::Verdicts), _, Some(verdict)) => {
                    Some(Value::Verdict(Verdict::parse(verdict, table)?))
                }
                _ => return err(EINVAL),
            };
        let user_data =
            Some(element.get(ELEMENT_USER_DATA).unwrap_or_default()).filter(|it| it.len() <= MAX_USER_DATA);
        Ok((key, Element { value, user_data: user_data.or_errno(ERANGE)?.into(), _charge: charge.into() }))
    }
}

impl Element {
    pub fn encode(&self, key: &Key, table: &Table) -> Message {
        let data = |bytes: &[u8]| Message::nest().with(DATA_VALUE, bytes);
        let end = (!key.is_start).then_some(ELEMENT_INTERVAL_END.to_be_bytes());
        let message = Message::nest().with_nest(ELEMENT_KEY, data(&key.bytes)).with_some(ELEMENT_FLAGS, end);
        let message = match &self.value {
            Some(Value::Verdict(verdict)) => message.with_nest(ELEMENT_DATA, verdict.encode(table)),
            Some(Value::Bytes(bytes)) => message.with_nest(ELEMENT_DATA, data(bytes)),
            None => message,
        };
        if self.user_data.is_empty() { message } else { message.with(ELEMENT_USER_DATA, &self.user_data[..]) }
    }
}
