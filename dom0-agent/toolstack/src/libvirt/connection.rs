//! A connection to libvirt: its domains, their events, and their QEMU monitors.
//!
//! Any call may wait for as long as libvirt works on the domain, or runs a hook for it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use nix::libc::free;
use parking_lot::Mutex;
use serde_json::{Value, json};
use uuid::Uuid;
use xfilter_guest::monitor::{Monitor, outcome};
use xfilter_guest::{Error, Qemu};
use xfilter_inspector::printable;
use xfilter_model::{Domain, State};

use super::api::{Api, Connect, Dom, api};
use super::process::{has_qemu, process_of};
use super::xml::parse_domain;

const ERROR_NO_DOMAIN: c_int = 42;
/// A daemon that misses this many messages, this many seconds apart, counts as gone.
const KEEPALIVE: (u32, c_int) = (3, 5);

pub struct Connection {
    api: &'static Api,
    connection: Connect,
    callbacks: Mutex<Vec<c_int>>,
}

// SAFETY: libvirt's connections are made for use by many threads.
unsafe impl Send for Connection {}
// SAFETY: as above.
unsafe impl Sync for Connection {}

/// The calling thread's last failure.
fn last_error(api: &Api) -> String {
    // SAFETY: the result is never null, and stays valid until this thread's next call.
    printable(unsafe { CStr::from_ptr((api.virGetLastErrorMessage)()) }.to_bytes())
        .replace("\\x22", "'")
}

impl Connection {
    pub fn connect(uri: &str) -> Result<Self, Error> {
        let api = api().map_err(Error::NoLibvirt)?;
        let failure = |cause| Error::LibvirtUnreachable { uri: uri.into(), cause };
        let name = CString::new(uri).map_err(|error| failure(error.to_string()))?;
        // SAFETY: the name is NUL-terminated.
        let connection = unsafe { (api.virConnectOpen)(name.as_ptr()) };
        if connection.is_null() {
            return Err(failure(last_error(api)));
        }
        // SAFETY: the connection is open.
        unsafe { (api.virConnectSetKeepAlive)(connection, KEEPALIVE.1, KEEPALIVE.0) };
        Ok(Self { api, connection, callbacks: Mutex::default() })
    }

    /// Does not ask the daemon.
    pub fn is_alive(&self) -> bool {
        // SAFETY: the connection is open.
        unsafe { (self.api.virConnectIsAlive)(self.connection) == 1 }
    }

    fn failure(&self) -> Error {
        Error::Libvirt(last_error(self.api))
    }

    /// A domain that is not there is no failure.
    fn absent<T>(&self) -> Result<Option<T>, Error> {
        // SAFETY: the call takes no argument.
        let code = unsafe { (self.api.virGetLastErrorCode)() };
        if code == ERROR_NO_DOMAIN { Ok(None) } else { Err(self.failure()) }
    }

    fn handle(self: &Arc<Self>, dom: Dom) -> Result<Option<Handle>, Error> {
        if dom.is_null() { self.absent() } else { Ok(Some(Handle(Arc::clone(self), dom))) }
    }

    fn by_uuid(self: &Arc<Self>, uuid: Uuid) -> Result<Option<Handle>, Error> {
        // SAFETY: the connection is open, and a UUID has the 16 bytes that are read.
        self.handle(unsafe {
            (self.api.virDomainLookupByUUID)(self.connection, uuid.as_bytes().as_ptr())
        })
    }

    fn by_name(self: &Arc<Self>, name: &str) -> Result<Option<Handle>, Error> {
        let Ok(name) = CString::new(name) else { return Ok(None) };
        // SAFETY: the connection is open, and the name is NUL-terminated.
        self.handle(unsafe { (self.api.virDomainLookupByName)(self.connection, name.as_ptr()) })
    }

    /// Whether a domain of that name runs on this host, and this libvirt does not know it.
    pub fn overlooks(self: &Arc<Self>, name: &str) -> bool {
        !matches!(self.by_name(name), Ok(Some(_))) && has_qemu(name)
    }

    pub fn uuid_of(self: &Arc<Self>, name: &str) -> Result<Option<Uuid>, Error> {
        Ok(self.by_name(name)?.map(|handle| uuid_of(self.api, handle.1)))
    }

    pub fn domain(self: &Arc<Self>, uuid: Uuid) -> Result<Option<Domain>, Error> {
        self.by_uuid(uuid)?.map_or(Ok(None), |handle| handle.describe())
    }

    /// By number, UUID or name, in the order that virsh tries them.
    pub fn find(self: &Arc<Self>, text: &str) -> Result<Option<Domain>, Error> {
        let mut handle = None;
        if let Ok(number @ 0..) = text.parse() {
            // SAFETY: the connection is open.
            handle =
                self.handle(unsafe { (self.api.virDomainLookupByID)(self.connection, number) })?;
        } else if let Ok(uuid) = Uuid::try_parse(text) {
            handle = self.by_uuid(uuid)?;
        }
        if handle.is_none() {
            handle = self.by_name(text)?;
        }
        handle.map_or(Ok(None), |handle| handle.describe())
    }

    /// Every domain, running or not.
    pub fn uuids(self: &Arc<Self>) -> Result<Vec<Uuid>, Error> {
        let mut list = ptr::null_mut();
        // SAFETY: the connection is open, and `list` is a place for the result.
        let count =
            unsafe { (self.api.virConnectListAllDomains)(self.connection, &raw mut list, 0) };
        let count = usize::try_from(count).map_err(|_| self.failure())?;
        // SAFETY: the list has that many domains, each ours to free, as is the list.
        let handles: Vec<_> =
            (0..count).map(|index| Handle(Arc::clone(self), unsafe { *list.add(index) })).collect();
        // SAFETY: as above.
        unsafe { free(list.cast()) };
        Ok(handles.iter().map(|handle| uuid_of(self.api, handle.1)).collect())
    }

    pub fn qemu(self: &Arc<Self>, uuid: Uuid) -> Result<Qemu, Error> {
        let mut handle = self.by_uuid(uuid)?.ok_or(Error::Libvirt("the domain has gone".into()))?;
        let thread = &handle.execute("query-cpus-fast", &json!({}))?[0]["thread-id"];
        let hardware = &handle.execute("query-uuid", &json!({}))?["UUID"];
        let hardware = hardware.as_str().and_then(|text| Uuid::try_parse(text).ok());
        let pid = thread.as_u64().and_then(|thread| process_of(thread, &handle.name(), hardware?));
        let hidden = || {
            Error::Unreadable(std::io::Error::other(
                "the domain's QEMU is not among the processes here",
            ))
        };
        Ok(Qemu::new(Box::new(handle), pid.ok_or_else(hidden)?))
    }

    /// Calls `changed` whenever a domain changes its state, name, devices or metadata. It must not
    /// wait, or call libvirt.
    pub fn watch(&self, changed: impl Fn(Uuid) + Send + Sync + 'static) -> Result<(), Error> {
        type Listener = Arc<dyn Fn(Dom) + Send + Sync>;
        unsafe extern "C" fn tell(dom: Dom, listener: *mut c_void) {
            // SAFETY: libvirt passes back what was registered below, until it calls `forget`.
            unsafe { (*listener.cast::<Listener>())(dom) }
        }
        unsafe extern "C" fn lifecycle(
            _: Connect,
            dom: Dom,
            _: c_int,
            _: c_int,
            listener: *mut c_void,
        ) {
            // SAFETY: as in `tell`.
            unsafe { tell(dom, listener) }
        }
        unsafe extern "C" fn device(_: Connect, dom: Dom, _: *const c_char, listener: *mut c_void) {
            // SAFETY: as in `tell`.
            unsafe { tell(dom, listener) }
        }
        unsafe extern "C" fn metadata(
            _: Connect,
            dom: Dom,
            _: c_int,
            _: *const c_char,
            listener: *mut c_void,
        ) {
            // SAFETY: as in `tell`.
            unsafe { tell(dom, listener) }
        }
        unsafe extern "C" fn forget(listener: *mut c_void) {
            // SAFETY: it is the box made below, and this is its last use.
            drop(unsafe { Box::from_raw(listener.cast::<Listener>()) });
        }
        const LIFECYCLE: c_int = 0;
        const DEVICE_REMOVED: c_int = 15;
        const DEVICE_ADDED: c_int = 19;
        const METADATA_CHANGE: c_int = 23;

        let api = self.api;
        let listener: Listener = Arc::new(move |dom| changed(uuid_of(api, dom)));
        for (event, callback) in [
            (LIFECYCLE, lifecycle as *const c_void),
            (DEVICE_ADDED, device as *const c_void),
            (DEVICE_REMOVED, device as *const c_void),
            (METADATA_CHANGE, metadata as *const c_void),
        ] {
            let listener = Box::into_raw(Box::new(Arc::clone(&listener))).cast();
            // SAFETY: each callback has the signature that libvirt documents for its event.
            let id = unsafe {
                (api.virConnectDomainEventRegisterAny)(
                    self.connection,
                    ptr::null_mut(),
                    event,
                    callback,
                    listener,
                    forget,
                )
            };
            if id < 0 {
                return Err(self.failure());
            }
            self.callbacks.lock().push(id);
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Each callback keeps the connection open.
        for id in self.callbacks.get_mut() {
            // SAFETY: the connection is open.
            unsafe { (self.api.virConnectDomainEventDeregisterAny)(self.connection, *id) };
        }
        // SAFETY: every handle holds `self`, so none is left.
        unsafe { (self.api.virConnectClose)(self.connection) };
    }
}

fn uuid_of(api: &Api, dom: Dom) -> Uuid {
    let mut bytes = [0; 16];
    // SAFETY: callers pass a live domain, and the call writes 16 bytes without asking the daemon.
    unsafe { (api.virDomainGetUUID)(dom, bytes.as_mut_ptr()) };
    Uuid::from_bytes(bytes)
}

struct Handle(Arc<Connection>, Dom);

/// # Safety
/// `text` is a NUL-terminated string from libvirt, which the caller may free.
unsafe fn take(text: *mut c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe {
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        free(text.cast());
        copy
    }
}

impl Handle {
    fn name(&self) -> String {
        // SAFETY: a live domain has a name, which is NUL-terminated and lasts as long as it does.
        unsafe { CStr::from_ptr((self.0.api.virDomainGetName)(self.1)) }.to_string_lossy().into()
    }

    fn describe(&self) -> Result<Option<Domain>, Error> {
        const PAUSED: c_int = 3;
        const SHUT_OFF: c_int = 5;
        const CRASHED: c_int = 6;
        const SUSPENDED: c_int = 7;
        const PAUSED_MIGRATION: c_int = 2;
        const PAUSED_STARTING_UP: c_int = 11;
        let Self(libvirt, dom) = self;
        let (mut state, mut reason) = (0, 0);
        // SAFETY: the domain is live, and both results have a place.
        if unsafe { (libvirt.api.virDomainGetState)(*dom, &raw mut state, &raw mut reason, 0) } < 0
        {
            return libvirt.absent();
        }
        let state = match (state, reason) {
            // If it has a number, it was started between these two calls.
            (SHUT_OFF, _) | (PAUSED, PAUSED_STARTING_UP) => State::Starting,
            (PAUSED, PAUSED_MIGRATION) => State::Migrating,
            (PAUSED | CRASHED | SUSPENDED, _) => State::Paused,
            _ => State::Running,
        };
        // SAFETY: the domain is live.
        let xml = unsafe { (libvirt.api.virDomainGetXMLDesc)(*dom, 0) };
        if xml.is_null() {
            return libvirt.absent();
        }
        // SAFETY: the text is ours to free.
        parse_domain(&unsafe { take(xml) }, state).map(Some)
    }
}

impl Monitor for Handle {
    fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value, Error> {
        let Self(libvirt, dom) = self;
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        let request = CString::new(request).expect("JSON escapes NUL");
        let mut reply = ptr::null_mut();
        // SAFETY: the domain is live, the request is NUL-terminated, and `reply` is a place for the result.
        if unsafe {
            (libvirt.api.virDomainQemuMonitorCommand)(*dom, request.as_ptr(), &raw mut reply, 0)
        } < 0
        {
            return Err(libvirt.failure());
        }
        // SAFETY: on success the reply is set, and ours to free.
        outcome(serde_json::from_str(&unsafe { take(reply) }).unwrap_or_default(), command)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the domain is live, and this is its last use.
        unsafe { (self.0.api.virDomainFree)(self.1) };
    }
}
