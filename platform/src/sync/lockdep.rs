//! Checks lock order as Linux's lockdep does: it panics when an order could deadlock, though no deadlock has happened.
//!
//! Locks that are made at one place in the source, around one type, are a *class*. Each time a thread takes a lock while it
//! holds another, that adds an edge between their classes to a graph, which must have no cycle. Two locks of one class are
//! not compared, so their order is up to their module; but one lock may not be taken twice.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Each class has two nodes: an even one for its exclusive holders, and the next for its readers.
const MAX_NODES: usize = 1024;
/// The most locks that a thread may hold.
const MAX_HELD: usize = 48;

/// A bit for each pair of nodes: a holder of the first has waited for holders of the second.
static EDGES: [AtomicU64; MAX_NODES * MAX_NODES / 64] = [const { AtomicU64::new(0) }; _];
/// The first node of each class. Edges are added under its lock.
static CLASSES: parking_lot::Mutex<BTreeMap<Name, usize>> = parking_lot::Mutex::new(BTreeMap::new());

type Name = (u32, u32, &'static str, &'static str);

struct Held {
    count: Cell<usize>,
    /// The node and the address of each lock.
    locks: [Cell<(usize, *const Class)>; MAX_HELD],
}

thread_local!(static HELD: Held = const { Held { count: Cell::new(0), locks: [const { Cell::new((0, std::ptr::null())) }; _] } });

#[derive(Clone, Copy)]
pub enum Mode {
    Exclusive,
    /// A reader that waits behind a waiting writer, and so for the readers that hold that up.
    Shared,
    /// A reader that waits only for a writer that holds the lock.
    SharedRecursive,
}

pub struct Class {
    place: &'static Location<'static>,
    type_name: fn() -> &'static str,
    /// 0 until the lock is first taken.
    node: AtomicUsize,
}

impl Class {
    #[track_caller]
    pub const fn of<T>() -> Self {
        Self { place: Location::caller(), type_name: std::any::type_name::<T>, node: AtomicUsize::new(0) }
    }

    fn node(&self, mode: Mode) -> usize {
        let mut node = self.node.load(Relaxed);
        if node == 0 {
            let mut classes = CLASSES.lock();
            let (place, next) = (self.place, 2 * classes.len() + 2);
            node = *classes
                .entry((place.line(), place.column(), place.file(), (self.type_name)()))
                .or_insert(next);
            assert!(node < MAX_NODES, "too many classes of lock");
            self.node.store(node, Relaxed);
        }
        if let Mode::Exclusive = mode { node } else { node + 1 }
    }

    /// Call it before waiting for the lock.
    pub fn acquire(&self, mode: Mode) {
        let node = self.node(mode);
        let exclusive = node & !1;
        HELD.with(|held| {
            // Plain loops, since this runs unoptimised for every lock.
            let mut index = held.count.get();
            while index > 0 {
                index -= 1;
                let (from, lock) = held.locks[index].get();
                let is_allowed_again = matches!(mode, Mode::SharedRecursive) && from == node;
                assert!(
                    !std::ptr::eq(lock, self) || is_allowed_again,
                    "lock order: the lock of {} is taken twice",
                    self.place
                );
                if from & !1 != exclusive {
                    add_edge(from, exclusive);
                    if !matches!(mode, Mode::SharedRecursive) {
                        add_edge(from, exclusive + 1);
                    }
                }
            }
            held.push(node, self);
        });
    }

    /// For an attempt that does not wait, and so adds no edge.
    pub fn acquired_if(&self, is_acquired: bool, mode: Mode) -> bool {
        if is_acquired {
            HELD.with(|held| held.push(self.node(mode), self));
        }
        is_acquired
    }

    pub fn release(&self) {
        HELD.with(|held| {
            let last = held.count.get() - 1;
            let mut index = last;
            while !std::ptr::eq(held.locks[index].get().1, self) {
                index -= 1;
            }
            held.locks[index].set(held.locks[last].get());
            held.count.set(last);
        });
    }
}

impl Held {
    fn push(&self, node: usize, lock: &Class) {
        let count = self.count.get();
        self.locks[count].set((node, lock));
        self.count.set(count + 1);
    }
}

fn edge(from: usize, to: usize) -> (&'static AtomicU64, u64) {
    (&EDGES[(from * MAX_NODES + to) / 64], 1 << (to % 64))
}

fn has_edge(from: usize, to: usize) -> bool {
    let (word, bit) = edge(from, to);
    word.load(Relaxed) & bit != 0
}

fn add_edge(from: usize, to: usize) {
    if has_edge(from, to) {
        return;
    }
    let classes = CLASSES.lock();
    if let Some(path) = find_path(to, from, 2 * classes.len() + 2) {
        let describe = |node: &usize| {
            let ((line, _, file, type_name), _) =
                classes.iter().find(|(_, first)| **first == node & !1).unwrap();
            format!("{type_name} ({file}:{line})")
        };
        let injected: Vec<_> = path.iter().map(describe).collect();
        let (wanted, held) = (describe(&to), describe(&from));
        panic!(
            "lock order: {wanted} is taken under {held}, but the order has been: {}",
            injected.join(", then ")
        );
    }
    let (word, bit) = edge(from, to);
    word.fetch_or(bit, Relaxed);
}

/// The nodes of a shortest path, both ends included.
fn find_path(start: usize, end: usize, node_count: usize) -> Option<Vec<usize>> {
    let mut previous = vec![None; node_count];
    let mut queue = std::collections::VecDeque::from([start]);
    while let Some(node) = queue.pop_front() {
        if node == end {
            let mut path: Vec<_> = std::iter::successors(Some(end), |node| previous[*node]).collect();
            path.reverse();
            return Some(path);
        }
        for (word_index, word) in EDGES[node * MAX_NODES / 64..][..node_count.div_ceil(64)].iter().enumerate()
        {
            let mut bits = word.load(Relaxed);
            while bits != 0 {
                let next = word_index * 64 + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                if next != start && previous[next].is_none() {
                    previous[next] = Some(node);
                    queue.push_back(next);
                }
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use crate::sync::{Mutex, RwLock};

    #[test]
    #[should_panic(expected = "lock order")]
    fn a_cycle_through_three_classes_is_found_without_a_deadlock() {
        let (a, b, c) = (Mutex::new(()), Mutex::new(()), Mutex::new(()));
        for (outer, inner) in [(&a, &b), (&b, &c), (&c, &a)] {
            let _held = (outer.lock(), inner.lock());
        }
    }

    #[test]
    #[should_panic(expected = "lock order")]
    fn readers_can_deadlock_behind_a_writer() {
        let (a, b) = (RwLock::new(()), Mutex::new(()));
        drop((a.read(), b.lock()));
        drop((b.lock(), a.read()));
    }

    #[test]
    #[should_panic(expected = "taken twice")]
    fn a_second_read_can_deadlock_behind_a_writer() {
        let lock = RwLock::new(());
        let _held = (lock.read(), lock.read());
    }

    #[test]
    fn an_attempt_or_a_recursive_read_cannot_close_a_cycle() {
        let (a, b) = (RwLock::new(()), Mutex::new(()));
        drop((a.read(), b.lock()));
        let _held = b.lock();
        drop(a.read_recursive());
        assert!(a.try_write().is_some());
    }
}
