//! Writes the segments, and keeps them within their limits.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use xfilter_rules::{VmId, VmRef};

use super::segment::{Segment, union};
use super::{Batch, Micros, View};

const MIN_SEGMENT_BYTES: u64 = 32 << 10;
const MAX_SEGMENT_BYTES: u64 = 8 << 20;
/// Records go a segment at a time, so these say how much sooner than its limit one may go.
const SEGMENTS_PER_SIZE: u64 = 128;
const SEGMENTS_PER_AGE: Micros = 16;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub bytes: u64,
    pub age: Micros,
}

/// One VM's segments, or the host's.
#[derive(Default)]
struct Stream {
    /// Oldest first.
    segments: VecDeque<Segment>,
    /// It stands for all that have been erased.
    erased: Option<Segment>,
    /// The last segment, while it may be continued.
    file: Option<File>,
}

impl Stream {
    fn all(&self) -> impl Iterator<Item = &Segment> {
        self.erased.iter().chain(&self.segments)
    }

    fn disk_bytes(&self) -> u64 {
        self.all().map(|segment| segment.disk_bytes(0)).sum()
    }

    fn erase_oldest(&mut self, folder: &Path) -> io::Result<()> {
        if self.segments.len() == 1 {
            self.file = None;
        }
        let Some(oldest) = self.segments.front_mut() else { return Ok(()) };
        if oldest.holds.is_none() {
            remove(oldest, folder)?;
            self.segments.pop_front();
            return Ok(());
        }
        oldest.holds = union(oldest.holds, self.erased.as_ref().and_then(|erased| erased.holds));
        match oldest.erase(folder) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => (oldest.is_erased, oldest.record_bytes) = (true, 0),
        }
        let earlier = std::mem::replace(&mut self.erased, self.segments.pop_front());
        earlier.map_or(Ok(()), |earlier| remove(&earlier, folder))
    }
}

fn remove(segment: &Segment, folder: &Path) -> io::Result<()> {
    match fs::remove_file(segment.path(folder)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

pub struct Files {
    folder: PathBuf,
    streams: HashMap<Option<VmRef>, Stream>,
    disk_bytes: u64,
    next_number: u64,
}

impl Files {
    /// The folder is made when there is something to write.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let mut files = Vec::new();
        if folder.exists() {
            for entry in fs::read_dir(&folder)? {
                let path = entry?.path();
                files.extend(Segment::number_of(&path).map(|number| (number, path)));
            }
        }
        files.sort();
        let next_number = files.last().map_or(1, |(number, _)| number.saturating_add(1));
        let mut journal = Self { folder, streams: HashMap::new(), disk_bytes: 0, next_number };
        for (number, path) in files {
            let Some(segment) = Segment::load(&path, number)? else {
                fs::remove_file(path)?;
                continue;
            };
            let key = segment.vm.as_ref().map(VmId::reference);
            let stream = journal.streams.entry(key).or_default();
            if !segment.is_erased {
                stream.segments.push_back(segment);
            } else if let Some(earlier) = stream.erased.replace(segment) {
                remove(&earlier, &journal.folder)?;
            }
        }
        journal.recount();
        Ok(journal)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    fn recount(&mut self) {
        self.streams.retain(|_, stream| stream.all().next().is_some());
        self.disk_bytes = self.streams.values().map(Stream::disk_bytes).sum();
    }

    /// Says that every VM was being recorded for this time.
    pub fn cover(&mut self, from: Micros, until: Micros, limits: Limits) -> io::Result<()> {
        self.write(None, &Batch::new(from), until, limits)
    }

    pub fn append(
        &mut self,
        vm: &VmId,
        batch: &Batch,
        until: Micros,
        limits: Limits,
    ) -> io::Result<()> {
        self.write(Some(vm), batch, until, limits)
    }

    fn write(
        &mut self,
        vm: Option<&VmId>,
        batch: &Batch,
        until: Micros,
        limits: Limits,
    ) -> io::Result<()> {
        let (key, more) = (vm.map(VmId::reference), batch.bytes.len() as u64);
        let fresh = Segment::new(self.next_number, vm.cloned(), batch.from);
        let full = (limits.bytes / SEGMENTS_PER_SIZE).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        let continues = |last: &&Segment| {
            last.vm == fresh.vm
                && last.covers.1 == batch.from
                && last.record_bytes < full
                && until - last.covers.0 <= limits.age / SEGMENTS_PER_AGE
        };
        // Making room may end the very segment that would have been continued.
        let (is_continued, growth) = loop {
            let open = self.streams.get(&key).filter(|stream| stream.file.is_some());
            let last = open.and_then(|stream| stream.segments.back()).filter(continues);
            let growth = last
                .map_or(fresh.disk_bytes(more), |last| last.disk_bytes(more) - last.disk_bytes(0));
            if self.disk_bytes + growth <= limits.bytes {
                break (last.is_some(), growth);
            }
            self.shrink()?;
        };
        let stream = self.streams.entry(key).or_default();
        match (stream.file.take(), stream.segments.back_mut()) {
            (Some(file), Some(last)) if is_continued => {
                last.append(&file, batch, until)?;
                stream.file = Some(file);
            }
            _ => {
                let mut segment = fresh;
                self.next_number += 1;
                fs::create_dir_all(&self.folder)?;
                let file = File::create_new(segment.path(&self.folder))?;
                if let Err(error) = segment.append(&file, batch, until) {
                    return remove(&segment, &self.folder).and(Err(error));
                }
                stream.segments.push_back(segment);
                stream.file = Some(file);
            }
        }
        self.disk_bytes += growth;
        Ok(())
    }

    /// Whoever takes the most room gives some up, so a flood erases only its own VM's past.
    fn shrink(&mut self) -> io::Result<()> {
        let streams = self.streams.values_mut().filter(|stream| !stream.segments.is_empty());
        let largest = streams
            .max_by_key(|stream| stream.disk_bytes())
            .ok_or_else(|| io::Error::other("its size limit leaves no room"))?;
        let erased = largest.erase_oldest(&self.folder);
        self.recount();
        erased
    }

    pub fn prune(&mut self, now: Micros, limits: Limits) -> io::Result<()> {
        let cutoff = now.saturating_sub(limits.age);
        let is_old = |segment: &Segment| {
            union(segment.holds, Some(segment.covers)).is_some_and(|(first, _)| first < cutoff)
        };
        let aged = self.streams.values_mut().try_for_each(|stream| {
            while stream.segments.front().is_some_and(is_old) {
                stream.erase_oldest(&self.folder)?;
            }
            let is_over = |erased: &mut Segment| erased.holds.is_none_or(|(_, last)| last < cutoff);
            stream.erased.take_if(is_over).map_or(Ok(()), |erased| remove(&erased, &self.folder))
        });
        self.recount();
        aged?;
        while self.disk_bytes > limits.bytes {
            self.shrink()?;
        }
        Ok(())
    }

    /// Each VM that has segments, under each name that it had.
    pub fn vms(&self) -> Vec<VmId> {
        let segments = self.streams.values().flat_map(Stream::all);
        let mut vms: Vec<_> = segments.filter_map(|segment| segment.vm.clone()).collect();
        vms.dedup();
        vms
    }

    pub fn forget(&mut self, vm: &VmId) -> io::Result<()> {
        let key = Some(vm.reference());
        let segments = self.streams.get(&key).into_iter().flat_map(Stream::all);
        segments.into_iter().try_for_each(|segment| remove(segment, &self.folder))?;
        self.streams.remove(&key);
        self.recount();
        Ok(())
    }

    /// What has been written so far. Searching it does not hold up further writes.
    pub fn view(&self) -> View {
        let segments = self.streams.values().flat_map(Stream::all).cloned().collect();
        View { folder: self.folder.clone(), segments }
    }
}
