//! The requests that change sets and their elements.

use super::{MAX_CHAINS, Request, Transaction};
use crate::net::netfilter::ruleset::Table;
use crate::net::netfilter::set::Set;
use crate::prelude::*;
use abi::netfilter::set::*;
use abi::netlink::{Attributes, flag};
use std::collections::BTreeSet;

const MAX_ELEMENTS: usize = 65_536;
const ELEMENT_COST: u64 = 512;

impl Table {
    fn bound_sets(&self) -> BTreeSet<u64> {
        self.chains.values().flat_map(|chain| chain.sets()).collect()
    }

    /// An anonymous set lasts as long as its rule.
    pub(super) fn drop_unbound_sets(&mut self) {
        let mut bound = self.bound_sets();
        bound.extend(self.set_ids.values());
        self.sets.retain(|handle, set| set.flags & FLAG_ANONYMOUS == 0 || bound.contains(handle));
    }
}

impl Transaction<'_> {
    pub(super) fn new_set(&mut self, request: Request<'_>) -> SysResult<()> {
        let (charge, attributes, pattern) = (self.charge(request)?, request.attributes, request.name(NAME)?);
        let table = self.table(request, TABLE)?;
        let taken: BTreeSet<_> = table.sets.values().map(|set| &*set.name).collect();
        let mut names = (0..=taken.len()).map(|number| pattern.replacen("%d", &number.to_string(), 1));
        let set =
            Set::parse(names.find(|name| !taken.contains(&**name)).unwrap_or(pattern), attributes, charge)?;
        let handle = match table.sets.iter().find(|(_, other)| other.name == set.name) {
            Some((handle, old))
                if (old.flags, old.key_length, old.values) == (set.flags, set.key_length, set.values) =>
            {
                request.may_update().map(|()| *handle)?
            }
            Some(_) => return err(EEXIST),
            None if table.sets.len() >= MAX_CHAINS => return err(ENOBUFS),
            None => request.new_handle(HANDLE, &mut table.last_handle),
        };
        table.sets.entry(handle).or_insert(set);
        table.set_ids.extend(attributes.be32(ID).zip(Some(handle)));
        Ok(())
    }

    pub(super) fn delete_set(&mut self, request: Request<'_>) -> SysResult<()> {
        let table = self.table(request, TABLE)?;
        let handle =
            request.handle(HANDLE).map_or_else(|| table.set_named(request.attributes, [NAME, ID]), Ok)?;
        if table.bound_sets().contains(&handle) {
            return err(EBUSY);
        }
        table.sets.remove(&handle).map(drop).or_errno(ENOENT)
    }

    /// Adds the elements of the request, or deletes them. To delete none is to delete all.
    pub(super) fn change_elements(&mut self, request: Request<'_>, adds: bool) -> SysResult<()> {
        let (budget, list) = (self.budget, request.attributes.nested(LIST_ELEMENTS));
        let table = self.table(request, LIST_TABLE)?;
        let handle = table.set_named(request.attributes, [LIST_SET, LIST_SET_ID])?;
        let most = table.sets[&handle].size().unwrap_or(MAX_ELEMENTS).min(MAX_ELEMENTS);
        if list.is_none() && !adds {
            table.sets.entry(handle).and_modify(|set| set.elements = Arc::default());
        }
        for element in list.unwrap_or_default().map(|(_, element)| Attributes(element)) {
            let charge = || budget.charge(ELEMENT_COST + 4 * element.0.len() as u64).or_errno(ENOMEM);
            let (key, new) = match &table.sets[&handle] {
                set if adds => {
                    set.parse_element(table, element, charge()?).map(|(key, new)| (key, Some(new)))?
                }
                set => (set.parse_key(element)?, None),
            };
            let elements = Arc::make_mut(&mut table.sets.get_mut(&handle).or_errno(ENOENT)?.elements);
            match new {
                None => drop(elements.remove(&key).or_errno(ENOENT)?),
                Some(_) if elements.contains_key(&key) && request.flags & flag::EXCLUSIVE != 0 => {
                    return err(EEXIST);
                }
                Some(_) if elements.len() >= most && !elements.contains_key(&key) => return err(ENFILE),
                Some(new) => drop(elements.entry(key).or_insert(new)),
            }
        }
        Ok(())
    }
}
