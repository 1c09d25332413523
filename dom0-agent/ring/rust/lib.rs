//! A thin binding to the C ring. `include/xf_ring.h` describes its behaviour.

use std::ffi::{CStr, CString, c_int};
use std::fmt;
use std::io::IoSlice;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, null_mut};
use std::time::Duration;

#[allow(non_camel_case_types, dead_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

pub use sys::{XF_RING_LAYOUT as LAYOUT, xf_ring_options as Options, xf_ring_stat as Stat};

const BATCH: u16 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(c_int);

impl Error {
    pub const FULL: Self = Self(-libc::ENOBUFS);
    pub const TOO_LONG: Self = Self(-libc::EMSGSIZE);
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the call returns a C string, which is copied before any other call.
        f.write_str(&unsafe { CStr::from_ptr(sys::xf_ring_strerror(self.0)) }.to_string_lossy())
    }
}

impl std::error::Error for Error {}

fn checked(status: c_int) -> Result<usize, Error> {
    usize::try_from(status).map_err(|_| Error(status))
}

fn c_string(bytes: &[u8]) -> Result<CString, Error> {
    CString::new(bytes).map_err(|_| Error(-libc::ENOENT))
}

/// It is guarded against a file that is cut short.
pub struct Ring {
    raw: *mut sys::xf_ring,
    path: CString,
}

impl Ring {
    pub fn open(path: &Path, create: Option<&Options>) -> Result<Self, Error> {
        let mut ring = Self { raw: null_mut(), path: c_string(path.as_os_str().as_bytes())? };
        let create = create.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: every pointer is to a live value, but for the options, which may be null.
        checked(unsafe { sys::xf_ring_open(ring.path.as_ptr(), create, &raw mut ring.raw) })?;
        // SAFETY: the ring is open.
        checked(unsafe { sys::xf_ring_guard(ring.raw) })?;
        Ok(ring)
    }

    pub fn is_stale(&self) -> bool {
        // SAFETY: the ring is open, and the path is a C string.
        unsafe { sys::xf_ring_is_stale(self.raw, self.path.as_ptr()) }
    }

    pub fn stat(&self) -> Stat {
        let mut stat = Stat::default();
        // SAFETY: the ring is open, and the result has the right type.
        unsafe { sys::xf_ring_stat(self.raw, &raw mut stat) };
        stat
    }

    pub fn forget(&self, reader: &str) -> Result<(), Error> {
        let name = c_string(reader.as_bytes())?;
        // SAFETY: the ring is open, and the name is a C string.
        checked(unsafe { sys::xf_ring_reader_forget(self.raw, name.as_ptr()) }).map(drop)
    }

    pub fn writer(&self) -> Result<Writer<'_>, Error> {
        let mut writer = Writer(null_mut(), PhantomData);
        // SAFETY: the ring is open, and outlives the writer.
        checked(unsafe { sys::xf_ring_writer_open(self.raw, &raw mut writer.0) })?;
        Ok(writer)
    }

    pub fn reader(&self, name: Option<&str>, from_end: bool) -> Result<Reader<'_>, Error> {
        let name = name.map(|name| c_string(name.as_bytes())).transpose()?;
        let name = name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        let flags = if from_end { sys::XF_RING_FROM_END.cast_signed() } else { 0 };
        let records = vec![Default::default(); BATCH.into()];
        let mut it = Reader { raw: null_mut(), intake: null_mut(), records, ring: PhantomData };
        // SAFETY: the ring is open and outlives the reader, and the name is null or a C string.
        checked(unsafe { sys::xf_ring_reader_open(self.raw, name, flags, &raw mut it.raw) })?;
        // SAFETY: the reader is open, and is closed after its intake.
        checked(unsafe { sys::xf_ring_intake_open(it.raw, &raw mut it.intake) })?;
        Ok(it)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: it is null or open, and nothing that borrows it is left.
        unsafe { sys::xf_ring_close(self.raw) }
    }
}

impl Stat {
    pub fn readers(&self) -> &[sys::xf_ring_stat_xf_ring_reader_stat] {
        &self.readers[..self.reader_count as usize]
    }
}

impl sys::xf_ring_stat_xf_ring_reader_stat {
    /// Whoever may write the ring chooses it.
    pub fn name(&self) -> Vec<u8> {
        self.name.iter().map(|byte| byte.cast_unsigned()).take_while(|byte| *byte != 0).collect()
    }
}

pub struct Writer<'ring>(*mut sys::xf_ring_writer, PhantomData<&'ring Ring>);

impl Writer<'_> {
    pub fn write(&mut self, records: &[IoSlice<'_>], will_retry: bool) -> Result<usize, Error> {
        let count = records.len().try_into().unwrap_or(c_int::MAX);
        let flags = if will_retry { sys::XF_RING_WILL_RETRY.cast_signed() } else { 0 };
        // SAFETY: the writer is open, and an `IoSlice` is an `iovec`.
        checked(unsafe { sys::xf_ring_write_batch(self.0, records.as_ptr().cast(), count, flags) })
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        // SAFETY: it is null or open.
        unsafe { sys::xf_ring_writer_close(self.0) }
    }
}

pub struct Record<'a> {
    pub bytes: &'a [u8],
    /// Since 1970, as its writer claims.
    pub time: Duration,
}

/// A reader with one intake.
pub struct Reader<'ring> {
    raw: *mut sys::xf_ring_reader,
    intake: *mut sys::xf_ring_intake,
    records: Vec<sys::xf_ring_record>,
    ring: PhantomData<&'ring Ring>,
}

impl Reader<'_> {
    /// Commits the last batch, and returns the next.
    pub fn read(
        &mut self,
        patience: Duration,
    ) -> Result<impl ExactSizeIterator<Item = Record<'_>>, Error> {
        let (to, timeout_ms) = (self.records.as_mut_ptr(), patience.as_millis().try_into());
        let timeout_ms = timeout_ms.unwrap_or(c_int::MAX);
        // SAFETY: the intake is open, and there is room for that many records.
        let status = unsafe { sys::xf_ring_read_batch(self.intake, to, BATCH.into(), timeout_ms) };
        Ok(self.records[..checked(status)?].iter().map(|it| Record {
            // SAFETY: it lies in the intake's own memory, which only the next read changes.
            bytes: unsafe { std::slice::from_raw_parts(it.bytes.cast(), it.length as usize) },
            time: Duration::from_millis(it.time_ms),
        }))
    }

    pub fn commit(&mut self) {
        // SAFETY: the intake is open.
        unsafe { sys::xf_ring_commit(self.intake) }
    }

    pub fn lost(&self) -> u64 {
        // SAFETY: the reader is open.
        unsafe { sys::xf_ring_reader_lost(self.raw) }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        // SAFETY: each is null or open, and the intake goes first.
        unsafe {
            sys::xf_ring_intake_close(self.intake);
            sys::xf_ring_reader_close(self.raw);
        }
    }
}
