use slab::Slab;

/// Names an entry of a [`Table`], and one of its descriptors by a lane number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub(super) u64);

// From the lowest bit: 28 of index, 4 of lane, 31 of generation, and one that marks the loop's own.
const LANE_SHIFT: u32 = 28;
const LANES: u64 = 0xf << LANE_SHIFT;
const GENERATIONS: u32 = 1 << 31;

impl Token {
    /// A token for a descriptor outside any table. No table ever gives it out.
    pub const fn fixed(number: u16) -> Self {
        Self(number as u64)
    }

    /// The same entry's descriptor number `lane`, below 16.
    pub fn with_lane(self, lane: u8) -> Self {
        Self(self.0 & !LANES | u64::from(lane) << LANE_SHIFT & LANES)
    }

    pub fn lane(self) -> u8 {
        ((self.0 & LANES) >> LANE_SHIFT) as u8
    }

    fn new(index: usize, generation: u32) -> Self {
        Self(u64::from(generation) << 32 | index as u64)
    }

    fn index(self) -> usize {
        (self.0 & ((1 << LANE_SHIFT) - 1)) as usize
    }

    fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A worker's connections. Events, timers and jobs can outlive a connection; its token then finds
/// nothing, rather than the next connection in the same slot.
pub struct Table<T> {
    slots: Slab<(u32, T)>,
    /// Never 0, which is left to [`Token::fixed`].
    generation: u32,
}

impl<T> Table<T> {
    pub fn new() -> Self {
        Self { slots: Slab::new(), generation: 0 }
    }

    pub fn insert(&mut self, value: T) -> Token {
        self.generation = self.generation % (GENERATIONS - 1) + 1;
        Token::new(self.slots.insert((self.generation, value)), self.generation)
    }

    /// The lane is ignored.
    pub fn get_mut(&mut self, token: Token) -> Option<&mut T> {
        let (generation, value) = self.slots.get_mut(token.index())?;
        (*generation == token.generation()).then_some(value)
    }

    pub fn remove(&mut self, token: Token) -> Option<T> {
        self.get_mut(token)?;
        Some(self.slots.remove(token.index()).1)
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&T) -> bool) {
        self.slots.retain(|_, (_, value)| keeps(value));
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Token, &mut T)> {
        self.slots
            .iter_mut()
            .map(|(index, (generation, value))| (Token::new(index, *generation), value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_token_does_not_find_its_slots_next_tenant() {
        let mut table = Table::new();
        let old = table.insert("old");
        assert_eq!(table.get_mut(Token::fixed(0)), None);
        assert_eq!(table.remove(old.with_lane(3)), Some("old"));
        let new = table.insert("new");
        assert_eq!((old.index(), new.with_lane(3).lane()), (new.index(), 3));
        assert_eq!(table.get_mut(old), None);
    }
}
