//! The requests of nf_tables that read a ruleset.

use super::ruleset::{Chain, Rule, Ruleset, Table};
use super::set::Set;
use crate::prelude::*;
use abi::netfilter::expression::{ACCEPT, DROP, LIST_ELEMENT};
use abi::netfilter::{message::*, *};
use abi::netlink::{Attributes, Message};

const GENERATION_ID: u16 = 1;
/// So many fit in one attribute.
const ELEMENTS_IN_MESSAGE: usize = 16;

fn with_user_data(message: Message, kind: u16, data: &[u8]) -> Message {
    if data.is_empty() { message } else { message.with(kind, data) }
}

impl Ruleset {
    fn message(&self, kind: u8, family: u8) -> Message {
        let fixed = NetfilterMessage { family, version: 0, resource: (self.generation as u16).to_be_bytes() };
        Message::new(u16::from_be_bytes([SUBSYSTEM_TABLES, kind]), &fixed)
    }

    pub(super) fn table_message(&self, table: &Table) -> Message {
        let message = (self.message(NEW_TABLE, table.family).with_text(table::NAME, &table.name))
            .with_be32(table::USE, table.chains.len() as u32)
            .with_be64(table::HANDLE, table.handle)
            .with_be32(table::FLAGS, table.flags);
        with_user_data(message, table::USER_DATA, &table.user_data)
    }

    pub(super) fn set_message(&self, table: &Table, (handle, set): (&u64, &Set)) -> Message {
        let mut message = (self.message(NEW_SET, table.family).with_text(set::TABLE, &table.name))
            .with_text(set::NAME, &set.name)
            .with_be64(set::HANDLE, *handle)
            .with_be32(set::FLAGS, set.flags)
            .with_be32(set::KEY_LENGTH, set.key_length as u32);
        message.body.extend(&*set.description);
        message
    }

    pub(super) fn element_messages(&self, table: &Table, set: &Set) -> Vec<Message> {
        let elements = Vec::from_iter(&*set.elements);
        let messages = elements.chunks(ELEMENTS_IN_MESSAGE).map(|part| {
            let list = part
                .iter()
                .fold(Message::nest(), |list, (key, it)| list.with_nest(LIST_ELEMENT, it.encode(key, table)));
            (self.message(NEW_ELEMENTS, table.family).with_text(set::LIST_TABLE, &table.name))
                .with_text(set::LIST_SET, &set.name)
                .with_nest(set::LIST_ELEMENTS, list)
        });
        messages.collect()
    }

    /// Those of the table's chains that `is_wanted` chooses.
    pub(super) fn chain_messages(&self, table: &Table, is_wanted: impl Fn(&Chain) -> bool) -> Vec<Message> {
        let references = table.references();
        let describe = |(handle, chain): (&u64, &Chain)| {
            let mut message = (self.message(NEW_CHAIN, table.family).with_text(chain::TABLE, &table.name))
                .with_text(chain::NAME, &chain.name)
                .with_be64(chain::HANDLE, *handle)
                .with_be32(chain::USE, (chain.rules.len() + references.get(handle).unwrap_or(&0)) as u32);
            if let Some(base) = &chain.base {
                let hook = Message::nest().with_be32(chain::HOOK_NUMBER, base.hook as u32);
                message = (message
                    .with_nest(chain::HOOK, hook.with_be32(chain::HOOK_PRIORITY, base.priority as u32)))
                .with_be32(chain::POLICY, if base.drops { DROP } else { ACCEPT } as u32)
                .with_text(chain::TYPE, base.kind)
                .with_be32(chain::FLAGS, chain::FLAG_BASE);
                message = base
                    .counter
                    .iter()
                    .fold(message, |it, counter| it.with_nest(chain::COUNTERS, counter.encode(false)));
            }
            with_user_data(message, chain::USER_DATA, &chain.user_data)
        };
        table.chains.iter().filter(|(_, chain)| is_wanted(chain)).map(describe).collect()
    }

    /// Those of the table's rules that `is_wanted` chooses. `resets` zeroes their counters.
    pub(super) fn rule_messages(
        &self,
        table: &Table,
        resets: bool,
        is_wanted: impl Fn(&Chain, &Rule) -> bool,
    ) -> Vec<Message> {
        let rules =
            table.chains.values().flat_map(|chain| chain.rules.iter().enumerate().map(move |it| (chain, it)));
        let describe = |(chain, (place, rule)): (&Chain, (usize, &Arc<Rule>))| {
            let elements = rule.expressions.iter().map(|expression| expression.encode(table, resets));
            let list = elements.fold(Message::nest(), |list, element| list.with_nest(LIST_ELEMENT, element));
            let message = (self.message(NEW_RULE, table.family).with_text(rule::TABLE, &table.name))
                .with_text(rule::CHAIN, &chain.name)
                .with_be64(rule::HANDLE, rule.handle)
                .with_some(
                    rule::POSITION,
                    chain.rules[..place].last().map(|previous| previous.handle.to_be_bytes()),
                )
                .with_nest(rule::EXPRESSIONS, list);
            with_user_data(message, rule::USER_DATA, &rule.user_data)
        };
        rules.filter(|(chain, (_, rule))| is_wanted(chain, rule)).map(describe).collect()
    }
}

/// The objects that a request names: all that have the family, the names and the handle that it gives.
pub fn get(ruleset: &Ruleset, kind: u8, body: &[u8]) -> SysResult<Vec<Message>> {
    let (NetfilterMessage { family, .. }, attributes) = Attributes::after(body).or_errno(EINVAL)?;
    let has_name = |kind, name: &str| attributes.text(kind).is_none_or(|wanted| wanted == name);
    // Each kind of request names its table in its first attribute.
    let tables =
        ruleset.tables.iter().filter(|table| [0, table.family].contains(&family) && has_name(1, &table.name));
    let is_wanted = |chain: &Chain, rule: &Rule| {
        has_name(rule::CHAIN, &chain.name)
            && attributes.be64(rule::HANDLE).is_none_or(|handle| handle == rule.handle)
    };
    Ok(match kind {
        GET_GENERATION => {
            vec![ruleset.message(NEW_GENERATION, 0).with_be32(GENERATION_ID, ruleset.generation)]
        }
        GET_TABLE => tables.map(|table| ruleset.table_message(table)).collect(),
        GET_CHAIN => tables
            .flat_map(|table| ruleset.chain_messages(table, |it| has_name(chain::NAME, &it.name)))
            .collect(),
        GET_RULE | GET_RULE_RESET => {
            tables.flat_map(|table| ruleset.rule_messages(table, kind == GET_RULE_RESET, is_wanted)).collect()
        }
        GET_ELEMENTS if attributes.get(set::LIST_ELEMENTS).is_some() => {
            return Err(unsupported("asking for one element of a set", EOPNOTSUPP));
        }
        GET_SET | GET_ELEMENTS => tables
            .flat_map(|table| table.sets.iter().map(move |set| (table, set)))
            .filter(|(_, (_, set))| has_name(set::NAME, &set.name))
            .flat_map(|(table, set)| match kind {
                GET_SET => vec![ruleset.set_message(table, set)],
                _ => ruleset.element_messages(table, set.1),
            })
            .collect(),
        // None can be made.
        GET_OBJECT | GET_FLOWTABLE => Vec::new(),
        _ => return err(EINVAL),
    })
}
