//! Finds senders in copies of a guest's virtual memory, where each read would be a costly request.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::sys::xf_profile;
use crate::{Doubt, Found, GuestPhys, GuestVirt, Inspector, Memory, Method, Query, Window};

pub const BLOCK_BYTES: usize = 512;
pub type Block = [u8; BLOCK_BYTES];
/// The most blocks that are asked for at once.
pub const MAX_FETCH: usize = 1024;

const KERNEL_HALF: u64 = 1 << 63;
const MAX_BLOCKS: usize = 65_536;
const MAX_PASSES: usize = 3;

pub struct Copier {
    inspector: Inspector,
    /// The blocks that the last pass read. The next one mostly reads the same.
    expected: Vec<GuestVirt>,
}

impl Copier {
    /// The profile's paging is not used: to the inspector, the kernel's half is one direct map.
    pub fn new(profile: xf_profile) -> Self {
        let flat = xf_profile { direct_map: KERNEL_HALF, direct_map_size: KERNEL_HALF, ..profile };
        Self { inspector: Inspector::new(flat), expected: Vec::new() }
    }

    /// `fetch` copies the block at each address, or gives `None` for one that is not mapped.
    ///
    /// The inspector guards against a running guest by reading things twice, which proves nothing
    /// of a copy. So a sender is named only if two passes in a row, on separate copies, agree.
    pub fn senders<E>(
        &mut self,
        mut fetch: impl FnMut(&[GuestVirt]) -> Result<Vec<Option<Block>>, E>,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<Vec<Found>, E> {
        let mut agreed = vec![None; queries.len()];
        let mut last: Vec<Found> = Vec::new();
        for _ in 0..MAX_PASSES {
            let found = self.pass(&mut fetch, method, queries)?;
            for ((agreed, before), now) in agreed.iter_mut().zip(&last).zip(&found) {
                if (&before.who, before.rebindable) == (&now.who, now.rebindable) {
                    agreed.get_or_insert_with(|| now.clone());
                }
            }
            if agreed.iter().all(Option::is_some) {
                break;
            }
            last = found;
        }
        Ok(agreed.into_iter().map(|found| found.unwrap_or(Found::unknown(Doubt::Torn))).collect())
    }

    fn pass<E>(
        &mut self,
        fetch: &mut impl FnMut(&[GuestVirt]) -> Result<Vec<Option<Block>>, E>,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<Vec<Found>, E> {
        let mut spare = HashMap::new();
        for addresses in std::mem::take(&mut self.expected).chunks(MAX_FETCH) {
            spare.extend(addresses.iter().map(|at| at.0).zip(fetch(addresses)?));
        }
        let mut failure = None;
        let mut obtain = |at: u64| match spare.remove(&at) {
            Some(block) => block,
            None if failure.is_some() => None,
            None => fetch(&[GuestVirt(at)]).map_err(|error| failure = Some(error)).ok()?.pop()?,
        };
        let copies = Copies { obtain: RefCell::new(&mut obtain), read: RefCell::default() };
        let found = self.inspector.senders(&copies, method, queries);
        let read = copies.read.into_inner();
        match failure {
            Some(error) => Err(error),
            None if read.len() >= MAX_BLOCKS => {
                Ok(vec![Found::unknown(Doubt::TooManySteps); queries.len()])
            }
            None => {
                self.expected = read.into_keys().map(GuestVirt).collect();
                // Neighbours share page tables.
                self.expected.sort_unstable();
                Ok(found)
            }
        }
    }
}

struct Copies<'a> {
    obtain: RefCell<&'a mut dyn FnMut(u64) -> Option<Block>>,
    read: RefCell<HashMap<u64, Option<Block>>>,
}

// SAFETY: it has no windows.
unsafe impl Memory for Copies<'_> {
    fn windows(&self) -> &[Window] {
        &[]
    }

    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
        let (mut read, mut at, mut rest) = (self.read.borrow_mut(), KERNEL_HALF | at.0, into);
        while !rest.is_empty() && read.len() < MAX_BLOCKS {
            let skip = usize::try_from(at % BLOCK_BYTES as u64).expect("it is below a block");
            let start = at - skip as u64;
            let Some(block) = read.entry(start).or_insert_with(|| self.obtain.borrow_mut()(start))
            else {
                return false;
            };
            let (part, after) = rest.split_at_mut(rest.len().min(BLOCK_BYTES - skip));
            part.copy_from_slice(&block[skip..][..part.len()]);
            (at, rest) = (start.wrapping_add(BLOCK_BYTES as u64), after);
        }
        rest.is_empty()
    }
}
