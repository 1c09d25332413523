//! Reading and watching xenstore.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::libc::free;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::api::{Api, Handle};
use super::failure;
use crate::Error;

const NO_TRANSACTION: u32 = 0;

pub struct Xenstore {
    api: &'static Api,
    handle: Handle,
}

// SAFETY: libxenstore locks its handles.
unsafe impl Send for Xenstore {}
// SAFETY: as above.
unsafe impl Sync for Xenstore {}

/// A key that is not there is no failure.
fn absent<T: Default>(path: &CStr) -> Result<T, Error> {
    if io::Error::last_os_error().kind() == io::ErrorKind::NotFound {
        return Ok(T::default());
    }
    Err(failure(&format!("read {path:?} from xenstore")))
}

impl Xenstore {
    pub(super) fn open(api: &'static Api) -> Result<Self, Error> {
        // SAFETY: the call takes no pointer.
        let handle = unsafe { (api.xs_open)(0) };
        if handle.is_null() { Err(failure("reach xenstore")) } else { Ok(Self { api, handle }) }
    }

    pub(super) fn read(&self, path: &str) -> Result<Option<String>, Error> {
        let (path, mut size) = (CString::new(path).unwrap_or_default(), 0);
        // SAFETY: the handle is open. The result is NUL-terminated, and ours to free.
        unsafe {
            let value =
                (self.api.xs_read)(self.handle, NO_TRANSACTION, path.as_ptr(), &raw mut size);
            if value.is_null() {
                return absent(&path);
            }
            let text = CStr::from_ptr(value).to_string_lossy().into_owned();
            free(value.cast());
            Ok(Some(text))
        }
    }

    pub(super) fn number(&self, path: &str) -> Result<Option<u16>, Error> {
        Ok(self.read(path)?.and_then(|text| text.parse().ok()))
    }

    /// The children whose names are numbers, in order.
    pub(super) fn numbered(&self, path: &str) -> Result<Vec<u32>, Error> {
        let (path, mut count) = (CString::new(path).unwrap_or_default(), 0);
        // SAFETY: the handle is open. The result is one allocation, with that many names.
        let mut numbers: Vec<u32> = unsafe {
            let names =
                (self.api.xs_directory)(self.handle, NO_TRANSACTION, path.as_ptr(), &raw mut count);
            if names.is_null() {
                return absent(&path);
            }
            let parse = |index| CStr::from_ptr(*names.add(index)).to_str().ok()?.parse().ok();
            let numbers = (0..count as usize).filter_map(parse).collect();
            free(names.cast());
            numbers
        };
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub(super) fn watch(&self, path: &CStr) -> Result<(), Error> {
        // SAFETY: the handle is open, and both texts are NUL-terminated.
        let is_set =
            unsafe { (self.api.xs_watch)(self.handle, path.as_ptr(), c"xfilter".as_ptr()) };
        if is_set { Ok(()) } else { Err(failure("watch xenstore")) }
    }

    /// The watched paths that have changed, as soon as there are any or `patience` is over.
    pub(super) fn changes(&self, patience: Duration) -> impl Iterator<Item = String> {
        // SAFETY: the handle is open, and owns the descriptor for as long.
        if let descriptor @ 0.. = unsafe { (self.api.xs_fileno)(self.handle) } {
            // SAFETY: as above.
            let source =
                PollFd::new(unsafe { BorrowedFd::borrow_raw(descriptor) }, PollFlags::POLLIN);
            let _ =
                poll(&mut [source], PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX));
        } else {
            std::thread::sleep(patience);
        }
        // SAFETY: the handle is open. An event is one allocation, whose first text is the path.
        std::iter::from_fn(|| unsafe {
            let event = (self.api.xs_check_watch)(self.handle);
            let path = CStr::from_ptr(*event.as_ref()?).to_string_lossy().into_owned();
            free(event.cast());
            Some(path)
        })
    }
}

impl Drop for Xenstore {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and not used again.
        unsafe { (self.api.xs_close)(self.handle) };
    }
}
