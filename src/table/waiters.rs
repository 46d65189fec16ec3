//! One key's waiters, in the order in which they are served.

use std::{collections::BTreeMap, mem};

use super::{
    rotation::{GroupId, Rotation},
    waiter::Waiter,
};

/// FIFO, or round robin between groups once any request for the key has a group. A key with no
/// waiter or one, which is nearly every key, needs no map.
#[derive(Debug, Default)]
pub(super) enum Waiters<W> {
    #[default]
    None,
    One(Box<Waiter<W>>),
    Many(Box<WaiterMap<W>>),
}

#[derive(Debug)]
pub(super) struct WaiterMap<W> {
    by_number: BTreeMap<u64, Waiter<W>>,
    rotation: Option<Rotation>,
}

impl<W> Waiters<W> {
    pub fn get_count(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(_) => 1,
            Self::Many(map) => map.by_number.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.get_count() == 0
    }

    pub fn has_rotation(&self) -> bool {
        self.get_rotation().is_some()
    }

    /// Starts the round robin. Those that already wait form one group.
    pub fn enable_rotation(&mut self) {
        let WaiterMap { by_number, rotation } = self.convert_to_map();
        rotation.get_or_insert_with(|| {
            let mut rotation = Rotation::default();
            by_number.keys().for_each(|&number| rotation.insert_waiter(None, number));
            rotation
        });
    }

    pub fn insert_waiter(&mut self, waiter: Waiter<W>) {
        if let Self::None = self {
            return *self = Self::One(Box::new(waiter));
        }
        let map = self.convert_to_map();
        if let Some(rotation) = &mut map.rotation {
            rotation.insert_waiter(waiter.options.group, waiter.number);
        }
        map.by_number.insert(waiter.number, waiter);
    }

    pub fn remove_waiter(&mut self, number: u64) -> Option<Waiter<W>> {
        let Self::Many(map) = self else {
            self.get_waiter_mut(number)?;
            let Self::One(waiter) = mem::take(self) else { return None };
            return Some(*waiter);
        };
        let waiter = map.by_number.remove(&number)?;
        if let Some(rotation) = &mut map.rotation {
            rotation.remove_waiter(waiter.options.group, number);
        }
        // A rotation remembers the last group served, so it stays.
        if map.by_number.is_empty() && map.rotation.is_none() {
            *self = Self::None;
        }
        Some(waiter)
    }

    pub fn record_grant(&mut self, group: GroupId, number: u64) {
        if let Self::Many(map) = self
            && let Some(rotation) = &mut map.rotation
        {
            rotation.record_grant(group, number);
        }
    }

    pub fn get_waiter_mut(&mut self, number: u64) -> Option<&mut Waiter<W>> {
        match self {
            Self::None => None,
            Self::One(waiter) => (waiter.number == number).then_some(waiter),
            Self::Many(map) => map.by_number.get_mut(&number),
        }
    }

    /// The waiter that is served next.
    pub fn get_first(&self) -> Option<&Waiter<W>> {
        match self.get_rotation() {
            Some((rotation, by_number)) => by_number.get(&rotation.get_first()?),
            None => self.get_oldest(),
        }
    }

    pub fn get_oldest(&self) -> Option<&Waiter<W>> {
        match self {
            Self::None => None,
            Self::One(waiter) => Some(waiter),
            Self::Many(map) => map.by_number.first_key_value().map(|(_, waiter)| waiter),
        }
    }

    pub fn get_newest(&self) -> Option<&Waiter<W>> {
        self.iter_by_arrival().next_back()
    }

    /// The waiter to reject when the queue is full: the newest of the largest group. With the group
    /// of an arriving request, `None` means that this request is the one to reject.
    pub fn find_eviction_target(&self, arriving: Option<GroupId>) -> Option<u64> {
        match self.get_rotation() {
            Some((rotation, _)) => rotation.find_eviction_target(arriving),
            None => self.get_newest().filter(|_| arriving.is_none()).map(|waiter| waiter.number),
        }
    }

    /// In the order in which they would be served.
    pub fn iter_waiters(&self) -> impl Iterator<Item = &Waiter<W>> {
        let rotated = self.get_rotation().into_iter().flat_map(|(rotation, by_number)| {
            rotation.iter_waiters().map(|number| &by_number[&number])
        });
        self.iter_by_arrival().take_while(|_| !self.has_rotation()).chain(rotated)
    }

    fn iter_by_arrival(&self) -> impl DoubleEndedIterator<Item = &Waiter<W>> {
        let (one, many) = match self {
            Self::None => (None, Default::default()),
            Self::One(waiter) => (Some(&**waiter), Default::default()),
            Self::Many(map) => (None, map.by_number.values()),
        };
        one.into_iter().chain(many)
    }

    fn get_rotation(&self) -> Option<(&Rotation, &BTreeMap<u64, Waiter<W>>)> {
        let Self::Many(map) = self else { return None };
        Some((map.rotation.as_ref()?, &map.by_number))
    }

    fn convert_to_map(&mut self) -> &mut WaiterMap<W> {
        let by_number = match mem::take(self) {
            Self::None => BTreeMap::new(),
            Self::One(waiter) => BTreeMap::from([(waiter.number, *waiter)]),
            Self::Many(map) => return self.set_map(map),
        };
        self.set_map(Box::new(WaiterMap { by_number, rotation: None }))
    }

    fn set_map(&mut self, map: Box<WaiterMap<W>>) -> &mut WaiterMap<W> {
        *self = Self::Many(map);
        let Self::Many(map) = self else { unreachable!("it was just set") };
        map
    }
}
