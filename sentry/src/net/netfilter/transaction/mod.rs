//! The requests of nf_tables that change a ruleset. A batch of them works on a copy, which then takes its place.

mod sets;

use super::Hook;
use super::expression::{Counter, Expression};
use super::ruleset::{BaseChain, Chain, Rule, Ruleset, Table};
use crate::base::{Budget, Charge};
use crate::prelude::*;
use abi::netfilter::expression::{ACCEPT, DROP};
use abi::netfilter::{message::*, *};
use abi::netlink::{Attributes, flag};
use std::collections::BTreeMap;

/// `NFT_NAME_MAXLEN`, `NFT_USERDATA_MAXLEN` and `NFT_RULE_MAXEXPRS`.
const MAX_NAME: usize = 255;
const MAX_USER_DATA: usize = 256;
const MAX_EXPRESSIONS: usize = 128;
/// Of a rule's expressions, as attributes.
const MAX_RULE_SIZE: usize = 16 << 10;
/// Of tables, and of the chains and of the sets in one.
const MAX_TABLES: usize = 256;
const MAX_CHAINS: usize = 4096;
/// Of rules in one chain.
const MAX_RULES: usize = 16_384;
/// `NF_IP_PRI_CONNTRACK`. NAT comes after tracking.
const CONNTRACK_PRIORITY: i32 = -200;

pub struct Transaction<'a> {
    ruleset: Ruleset,
    budget: &'a Arc<Budget>,
    /// The handles of the rules that this batch has added, by the ids that it gave them.
    rule_ids: BTreeMap<u32, u64>,
    /// A snapshot is being restored, whose messages give the handles.
    pub(super) keeps_handles: bool,
}

#[derive(Clone, Copy)]
struct Request<'a> {
    family: u8,
    flags: u16,
    attributes: Attributes<'a>,
    keeps_handles: bool,
}

impl Request<'_> {
    fn name(self, kind: u16) -> SysResult<String> {
        let name = self.attributes.text(kind).filter(|name| !name.is_empty()).or_errno(EINVAL)?;
        Some(name.into()).filter(|_| name.len() <= MAX_NAME).or_errno(ERANGE)
    }

    fn user_data(self, kind: u16) -> SysResult<Vec<u8>> {
        let data = self.attributes.get(kind).unwrap_or_default();
        Some(data.into()).filter(|_| data.len() <= MAX_USER_DATA).or_errno(ERANGE)
    }

    /// The handle by which it names an object that exists.
    fn handle(self, kind: u16) -> Option<u64> {
        self.attributes.be64(kind).filter(|_| !self.keeps_handles)
    }

    /// The handle for a new object.
    fn new_handle(self, kind: u16, last: &mut u64) -> u64 {
        let given = self.attributes.be64(kind).filter(|_| self.keeps_handles);
        let handle = given.map_or(*last + 1, |handle| handle.min(i64::MAX as u64));
        *last = handle.max(*last);
        handle
    }

    /// For a request to make an object that exists.
    fn may_update(self) -> SysResult<()> {
        match self.flags {
            flags if flags & flag::EXCLUSIVE != 0 => err(EEXIST),
            flags if flags & flag::REPLACE != 0 => err(EOPNOTSUPP),
            _ => Ok(()),
        }
    }

    fn base_chain(self) -> SysResult<Option<BaseChain>> {
        use Hook::*;
        let Some(hook) = self.attributes.nested(chain::HOOK) else { return Ok(None) };
        let (number, priority) =
            hook.be32(chain::HOOK_NUMBER).zip(hook.be32(chain::HOOK_PRIORITY)).or_errno(ENOENT)?;
        let hook =
            *[Prerouting, Input, Forward, Output, Postrouting].get(number as usize).or_errno(EOPNOTSUPP)?;
        let (kind, priority) = (self.attributes.text(chain::TYPE).unwrap_or("filter"), priority as i32);
        let kind = match kind {
            "filter" => "filter",
            "nat" if hook != Forward && priority > CONNTRACK_PRIORITY => "nat",
            "route" if hook == Output => "route",
            "nat" | "route" => return err(EOPNOTSUPP),
            _ => return err(ENOENT),
        };
        Ok(Some(BaseChain { hook, priority, kind, drops: false, counter: None }))
    }

    fn update_chain(self, chain: &mut Chain) -> SysResult<()> {
        let (policy, counters) =
            (self.attributes.be32(chain::POLICY), self.attributes.nested(chain::COUNTERS));
        let Some(base) = &mut chain.base else {
            return if policy.is_none() && counters.is_none() { Ok(()) } else { err(EOPNOTSUPP) };
        };
        base.counter = counters.map(|counters| Arc::new(Counter::parse(counters))).or(base.counter.take());
        match policy.map(|policy| policy as i32) {
            Some(policy @ (ACCEPT | DROP)) => base.drops = policy == DROP,
            Some(_) => return err(EINVAL),
            None => {}
        }
        Ok(())
    }
}

fn chain_in(table: &mut Table, handle: u64) -> SysResult<&mut Chain> {
    table.chains.get_mut(&handle).or_errno(ENOENT)
}

fn place_of(chain: &Chain, handle: u64) -> SysResult<usize> {
    chain.rules.iter().position(|rule| rule.handle == handle).or_errno(ENOENT)
}

impl<'a> Transaction<'a> {
    pub fn new(ruleset: &Ruleset, budget: &'a Arc<Budget>) -> Self {
        Self { ruleset: ruleset.clone(), budget, rule_ids: BTreeMap::new(), keeps_handles: false }
    }

    /// `kind` is `NFT_MSG_*`, and `flags` are those of its netlink header.
    pub fn apply(&mut self, kind: u8, flags: u16, body: &[u8]) -> SysResult<()> {
        let (NetfilterMessage { family, .. }, attributes) = Attributes::after(body).or_errno(EINVAL)?;
        let request = Request { family, flags, attributes, keeps_handles: self.keeps_handles };
        let outcome = match kind {
            NEW_TABLE => self.new_table(request),
            NEW_CHAIN => self.new_chain(request),
            NEW_RULE => self.new_rule(request),
            DELETE_TABLE | DESTROY_TABLE => self.delete_table(request),
            DELETE_CHAIN | DESTROY_CHAIN => self.delete_chain(request),
            DELETE_RULE | DESTROY_RULE => self.delete_rule(request),
            NEW_SET => self.new_set(request),
            DELETE_SET | DESTROY_SET => self.delete_set(request),
            NEW_ELEMENTS | DELETE_ELEMENTS => self.change_elements(request, kind == NEW_ELEMENTS),
            _ => Err(unsupported("the objects and flowtables of nf_tables", EOPNOTSUPP)),
        };
        match (kind, outcome) {
            (DESTROY_TABLE | DESTROY_CHAIN | DESTROY_RULE | DESTROY_SET, Err(ENOENT)) => Ok(()),
            _ => outcome,
        }
    }

    pub fn commit(self) -> SysResult<Ruleset> {
        let (mut ruleset, mut hooked) = (self.ruleset, Vec::new());
        for (place, table) in ruleset.tables.iter_mut().enumerate() {
            table.set_ids.clear();
            table.drop_unbound_sets();
            table.validate()?;
            let chains = table.chains.iter().filter(|_| table.flags & table::FLAG_DORMANT == 0);
            hooked.extend(
                chains.filter_map(|(handle, chain)| Some((chain.base.as_ref()?.priority, place, *handle))),
            );
        }
        hooked.sort_unstable();
        ruleset.hooked = hooked.into_iter().map(|(_, place, handle)| (place, handle)).collect();
        ruleset.generation = ruleset.generation.wrapping_add(1).max(1);
        Ok(ruleset)
    }

    /// For an object with this many bytes of attributes, and for its copy during a transaction.
    fn charge(&self, request: Request<'_>) -> SysResult<Charge> {
        self.budget.charge(512 + 8 * request.attributes.0.len() as u64).or_errno(ENOMEM)
    }

    fn table(&mut self, request: Request<'_>, kind: u16) -> SysResult<&mut Table> {
        let place = self.ruleset.table_named(request.family, request.attributes.text(kind))?;
        Ok(&mut self.ruleset.tables[place])
    }

    fn new_table(&mut self, request: Request<'_>) -> SysResult<()> {
        let flags = request.attributes.be32(table::FLAGS);
        if ![FAMILY_INET, FAMILY_IPV4, FAMILY_IPV6].contains(&request.family)
            || flags > Some(table::FLAG_DORMANT)
        {
            return Err(unsupported("a family or a flag of nf_tables' tables", EOPNOTSUPP));
        }
        if let Ok(table) = self.table(request, table::NAME) {
            table.flags = flags.unwrap_or(table.flags);
            return request.may_update();
        }
        if self.ruleset.tables.len() >= MAX_TABLES {
            return err(ENOBUFS);
        }
        let table = Table {
            family: request.family,
            name: request.name(table::NAME)?,
            flags: flags.unwrap_or(0),
            user_data: request.user_data(table::USER_DATA)?,
            last_handle: 0,
            chains: BTreeMap::new(),
            sets: BTreeMap::new(),
            set_ids: BTreeMap::new(),
            _charge: self.charge(request)?.into(),
            handle: request.new_handle(table::HANDLE, &mut self.ruleset.last_handle),
        };
        self.ruleset.tables.push(table);
        Ok(())
    }

    /// Without a family, or without a name, it deletes every table that has the other.
    fn delete_table(&mut self, request: Request<'_>) -> SysResult<()> {
        let (name, handle) = (request.attributes.text(table::NAME), request.handle(table::HANDLE));
        let is_meant = |table: &Table| {
            [0, table.family].contains(&request.family)
                && handle.map_or(name.is_none_or(|name| name == table.name), |handle| handle == table.handle)
        };
        if request.family != 0 && (name.is_some() || handle.is_some()) {
            let table = self.ruleset.tables.iter().find(|table| is_meant(table)).or_errno(ENOENT)?;
            if request.flags & flag::NOT_RECURSIVE != 0 && !table.chains.is_empty() {
                return err(EBUSY);
            }
        }
        self.ruleset.tables.retain(|table| !is_meant(table));
        Ok(())
    }

    fn new_chain(&mut self, request: Request<'_>) -> SysResult<()> {
        let (charge, base, attributes) = (self.charge(request)?, request.base_chain()?, request.attributes);
        let table = self.table(request, chain::TABLE)?;
        if attributes.be32(chain::FLAGS) > Some(chain::FLAG_BASE) {
            return Err(unsupported("a flag of nf_tables' chains", EOPNOTSUPP));
        }
        let named = table.chain_named(attributes.text(chain::NAME));
        if let Some(handle) = request.handle(chain::HANDLE).or(named.ok()) {
            let chain = chain_in(table, handle)?;
            request.may_update()?;
            let place = |base: &BaseChain| (base.hook, base.priority, base.kind);
            if base.is_some() && base.as_ref().map(place) != chain.base.as_ref().map(place) {
                return err(if chain.base.is_none() { EEXIST } else { EOPNOTSUPP });
            }
            match named {
                Ok(other) if other != handle => return err(EEXIST),
                Err(ENOENT) => (chain.name, chain._charge) = (request.name(chain::NAME)?, charge.into()),
                _ => {}
            }
            return request.update_chain(chain);
        }
        let (name, user_data) = (request.name(chain::NAME)?, request.user_data(chain::USER_DATA)?);
        let mut chain = Chain { name, base, user_data, rules: Vec::new(), _charge: charge.into() };
        request.update_chain(&mut chain)?;
        match request.new_handle(chain::HANDLE, &mut table.last_handle) {
            _ if table.chains.len() >= MAX_CHAINS => return err(ENOBUFS),
            handle if table.chains.contains_key(&handle) => return err(EEXIST),
            handle => table.chains.insert(handle, chain),
        };
        Ok(())
    }

    fn delete_chain(&mut self, request: Request<'_>) -> SysResult<()> {
        let table = self.table(request, chain::TABLE)?;
        let named = || table.chain_named(request.attributes.text(chain::NAME));
        let handle = request.handle(chain::HANDLE).map_or_else(named, Ok)?;
        let is_kept = request.flags & flag::NOT_RECURSIVE != 0 && !chain_in(table, handle)?.rules.is_empty();
        table.drop_unbound_sets();
        let own = chain_in(table, handle)?.targets().filter(|target| *target == handle).count();
        if is_kept || table.references().get(&handle).is_some_and(|count| *count > own) {
            return err(EBUSY);
        }
        table.chains.remove(&handle).map(drop).or_errno(ENOENT)
    }

    /// The handle of a rule that the request names by `handle`, or by `id` if this batch has added it.
    fn rule_handle(&self, request: Request<'_>, handle: u16, id: u16) -> SysResult<Option<u64>> {
        let by_id = || request.attributes.be32(id).map(|id| self.rule_ids.get(&id).copied().or_errno(ENOENT));
        request.handle(handle).map(Ok).or_else(by_id).transpose()
    }

    fn new_rule(&mut self, request: Request<'_>) -> SysResult<()> {
        let (attributes, _charge) = (request.attributes, self.charge(request)?);
        let position = self.rule_handle(request, rule::POSITION, rule::POSITION_ID)?;
        let table = self.table(request, rule::TABLE)?;
        let chain = table.chain_named(attributes.text(rule::CHAIN))?;
        let elements = attributes.nested(rule::EXPRESSIONS).unwrap_or_default();
        if elements.count() > MAX_EXPRESSIONS || elements.0.len() > MAX_RULE_SIZE && !request.keeps_handles {
            return err(EFBIG);
        }
        let expressions = elements.map(|(_, element)| Expression::parse(Attributes(element), table));
        let (expressions, user_data) =
            (expressions.collect::<SysResult<_>>()?, request.user_data(rule::USER_DATA)?);
        let replaced = request.handle(rule::HANDLE);
        let handle = replaced.unwrap_or_else(|| request.new_handle(rule::HANDLE, &mut table.last_handle));
        let (chain, rule) =
            (chain_in(table, chain)?, Arc::new(Rule { handle, expressions, user_data, _charge }));
        let (has, appends) = (|flag: u16| request.flags & flag != 0, request.flags & flag::APPEND != 0);
        match (replaced.map(|handle| place_of(chain, handle)).transpose()?, position) {
            (Some(_), _) if has(flag::EXCLUSIVE) => return err(EEXIST),
            (Some(place), _) if has(flag::REPLACE) => chain.rules[place] = rule,
            (Some(_), _) => return err(EOPNOTSUPP),
            _ if has(flag::REPLACE) || !has(flag::CREATE) => return err(EINVAL),
            _ if chain.rules.len() >= MAX_RULES => return err(ENOBUFS),
            (_, Some(neighbour)) => {
                chain.rules.insert(place_of(chain, neighbour)? + usize::from(appends), rule)
            }
            _ => chain.rules.insert(if appends { chain.rules.len() } else { 0 }, rule),
        }
        self.rule_ids.extend(attributes.be32(rule::ID).zip(Some(handle)));
        Ok(())
    }

    /// Without a handle it empties a chain, and without a chain all of a table's.
    fn delete_rule(&mut self, request: Request<'_>) -> SysResult<()> {
        let handle = self.rule_handle(request, rule::HANDLE, rule::ID)?;
        let table = self.table(request, rule::TABLE)?;
        let Some(name) = request.attributes.text(rule::CHAIN) else {
            table.chains.values_mut().for_each(|chain| chain.rules.clear());
            return Ok(());
        };
        let chain = table.chain_named(Some(name)).and_then(|handle| chain_in(table, handle))?;
        match handle {
            Some(handle) => drop(chain.rules.remove(place_of(chain, handle)?)),
            None => chain.rules.clear(),
        }
        Ok(())
    }
}
