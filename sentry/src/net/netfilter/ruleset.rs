//! The tables, chains and rules of one network namespace. A ruleset that is in use changes only in its counters.

use super::Hook;
use super::expression::{Action, Counter, Expression};
use super::set::Set;
use crate::base::Charge;
use crate::prelude::*;
use abi::netlink::Attributes;
use std::collections::BTreeMap;

/// `NFT_JUMP_STACK_SIZE`
const MAX_DEPTH: usize = 16;

#[derive(Clone)]
pub struct Ruleset {
    pub generation: u32,
    pub(super) last_handle: u64,
    pub(super) tables: Vec<Table>,
    /// The chains that are on hooks, in the order in which they run: each as its table's place and its handle.
    pub(super) hooked: Vec<(usize, u64)>,
}

#[derive(Clone)]
pub struct Table {
    pub family: u8,
    pub name: String,
    pub handle: u64,
    pub flags: u32,
    pub user_data: Vec<u8>,
    /// Of its chains, rules and sets.
    pub last_handle: u64,
    pub chains: BTreeMap<u64, Chain>,
    pub sets: BTreeMap<u64, Set>,
    /// During a transaction: the handles of the sets that it has made, by the ids that it gave them.
    pub set_ids: BTreeMap<u32, u64>,
    pub _charge: Arc<Charge>,
}

#[derive(Clone)]
pub struct Chain {
    pub name: String,
    pub base: Option<BaseChain>,
    pub user_data: Vec<u8>,
    pub rules: Vec<Arc<Rule>>,
    pub _charge: Arc<Charge>,
}

/// What a chain on a hook has.
#[derive(Clone)]
pub struct BaseChain {
    pub hook: Hook,
    pub priority: i32,
    /// "filter", "nat" or "route".
    pub kind: &'static str,
    pub drops: bool,
    /// Of the packets that its policy has decided.
    pub counter: Option<Arc<Counter>>,
}

pub struct Rule {
    pub handle: u64,
    pub expressions: Vec<Expression>,
    pub user_data: Vec<u8>,
    pub _charge: Charge,
}

impl Default for Ruleset {
    fn default() -> Self {
        Self { generation: 1, last_handle: 0, tables: Vec::new(), hooked: Vec::new() }
    }
}

impl Ruleset {
    pub(super) fn table_named(&self, family: u8, name: Option<&str>) -> SysResult<usize> {
        let name = name.or_errno(EINVAL)?;
        self.tables.iter().position(|table| table.family == family && table.name == name).or_errno(ENOENT)
    }
}

impl BaseChain {
    pub fn is_nat(&self) -> bool {
        self.kind == "nat"
    }
}

impl Chain {
    fn actions(&self) -> impl Iterator<Item = &Action> {
        self.rules.iter().flat_map(|rule| &rule.expressions).map(|expression| &expression.action)
    }

    /// The chain that each jump or goto leads to.
    pub fn targets(&self) -> impl Iterator<Item = u64> {
        self.actions().filter_map(|action| match action {
            Action::Verdict(verdict) => verdict.target(),
            _ => None,
        })
    }

    /// The set that each lookup is in.
    pub fn sets(&self) -> impl Iterator<Item = u64> {
        self.actions()
            .filter_map(|action| if let Action::Lookup { set, .. } = action { Some(*set) } else { None })
    }
}

/// What a chain or a map, and the chains that it leads to ask of a base chain.
#[derive(Clone, Copy)]
struct Needs {
    depth: usize,
    /// A bit for each `Hook` that it may be on.
    hooks: u8,
    nat: bool,
}

impl Table {
    pub fn chain_named(&self, name: Option<&str>) -> SysResult<u64> {
        let name = name.or_errno(EINVAL)?;
        self.chains.iter().find(|(_, chain)| chain.name == name).map(|(handle, _)| *handle).or_errno(ENOENT)
    }

    /// The set that one of these attributes names, the second by the id that this transaction gave it.
    pub fn set_named(&self, attributes: Attributes<'_>, [name, id]: [u16; 2]) -> SysResult<u64> {
        let named = self
            .sets
            .iter()
            .find(|(_, set)| attributes.text(name) == Some(&set.name))
            .map(|(handle, _)| handle);
        let handle = named.or(attributes.be32(id).and_then(|id| self.set_ids.get(&id)));
        handle.copied().filter(|handle| self.sets.contains_key(handle)).or_errno(ENOENT)
    }

    /// How many rules and elements lead to each chain.
    pub fn references(&self) -> BTreeMap<u64, usize> {
        let mut counts = BTreeMap::new();
        self.chains
            .values()
            .flat_map(Chain::targets)
            .chain(self.sets.values().flat_map(Set::targets))
            .for_each(|chain| *counts.entry(chain).or_default() += 1);
        counts
    }

    fn needs(&self, handle: u64, level: usize, known: &mut BTreeMap<u64, Needs>) -> SysResult<Needs> {
        if let Some(needs) = known.get(&handle) {
            return Ok(*needs);
        }
        if level > 2 * MAX_DEPTH {
            return err(EMLINK);
        }
        let (chain, set) = (self.chains.get(&handle), self.sets.get(&handle));
        let mut needs = Needs { depth: 0, hooks: u8::MAX, nat: false };
        for action in chain.into_iter().flat_map(Chain::actions) {
            needs.hooks &= action.hooks();
            needs.nat |= matches!(action, Action::Nat(_));
        }
        let targets =
            chain.into_iter().flat_map(Chain::targets).chain(set.into_iter().flat_map(Set::targets));
        let sets = chain.into_iter().flat_map(Chain::sets);
        for (next, step) in targets.map(|target| (target, 1)).chain(sets.map(|set| (set, 0))) {
            let Needs { depth, hooks, nat } = self.needs(next, level + 1, known)?;
            needs = Needs {
                depth: needs.depth.max(depth + step),
                hooks: needs.hooks & hooks,
                nat: needs.nat | nat,
            };
        }
        known.insert(handle, needs);
        Ok(needs)
    }

    /// Checks that no hook leads to a loop, or to an expression that cannot work there.
    pub fn validate(&self) -> SysResult<()> {
        let mut known = BTreeMap::new();
        for (handle, base) in
            self.chains.iter().filter_map(|(handle, chain)| Some((handle, chain.base.as_ref()?)))
        {
            match self.needs(*handle, 0, &mut known)? {
                needs if needs.depth >= MAX_DEPTH => return err(EMLINK),
                needs if needs.hooks & 1 << base.hook as u8 == 0 || needs.nat && !base.is_nat() => {
                    return err(EOPNOTSUPP);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
