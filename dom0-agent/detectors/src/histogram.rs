//! How often each value of a header field has been seen.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    /// Packets, by equal ranges of the field's values.
    pub bins: Vec<u64>,
    /// Those in which it differed from the one before, where Linux would keep it the same.
    pub changes: u64,
}

impl Histogram {
    pub fn new(bins: usize) -> Self {
        Self { bins: vec![0; bins], changes: 0 }
    }

    pub fn packets(&self) -> u64 {
        self.bins.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// Starts over if the other has different bins.
    pub fn add(&mut self, other: &Self) {
        if self.bins.len() != other.bins.len() {
            *self = Self::new(other.bins.len());
        }
        for (sum, more) in self.bins.iter_mut().zip(&other.bins) {
            *sum = sum.saturating_add(*more);
        }
        self.changes = self.changes.saturating_add(other.changes);
    }
}
