//! The functions of libvirt that are used.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::time::Duration;

use xfilter_guest::api;
use xfilter_guest::library::Loaded;

pub type Connect = *mut c_void;
pub type Dom = *mut c_void;
pub type FreeCallback = unsafe extern "C" fn(*mut c_void);

api! {
    virInitialize() -> c_int;
    virSetErrorFunc(*mut c_void, extern "C" fn(*mut c_void, *mut c_void)) -> ();
    virGetLastErrorCode() -> c_int;
    virGetLastErrorMessage() -> *const c_char;
    virEventRegisterDefaultImpl() -> c_int;
    virEventRunDefaultImpl() -> c_int;
    virConnectOpen(*const c_char) -> Connect;
    virConnectClose(Connect) -> c_int;
    virConnectIsAlive(Connect) -> c_int;
    virConnectSetKeepAlive(Connect, c_int, c_uint) -> c_int;
    virConnectListAllDomains(Connect, *mut *mut Dom, c_uint) -> c_int;
    virConnectDomainEventRegisterAny(Connect, Dom, c_int, *const c_void, *mut c_void, FreeCallback) -> c_int;
    virConnectDomainEventDeregisterAny(Connect, c_int) -> c_int;
    virDomainLookupByID(Connect, c_int) -> Dom;
    virDomainLookupByName(Connect, *const c_char) -> Dom;
    virDomainLookupByUUID(Connect, *const u8) -> Dom;
    virDomainFree(Dom) -> c_int;
    virDomainGetName(Dom) -> *const c_char;
    virDomainGetUUID(Dom, *mut u8) -> c_int;
    virDomainGetState(Dom, *mut c_int, *mut c_int, c_uint) -> c_int;
    virDomainGetXMLDesc(Dom, c_uint) -> *mut c_char;
    virDomainQemuMonitorCommand(Dom, *const c_char, *mut *mut c_char, c_uint) -> c_int;
}

/// Errors are returned, so libvirt need not print them too.
extern "C" fn keep_quiet(_: *mut c_void, _: *mut c_void) {}

fn load() -> Result<Api, Box<dyn std::error::Error>> {
    let api = Api::open("libvirt-qemu.so.0")?;
    // SAFETY: no pointer is followed. The event loop must be registered before any connection.
    unsafe {
        if (api.virInitialize)() < 0 || (api.virEventRegisterDefaultImpl)() < 0 {
            return Err("it failed to start".into());
        }
        (api.virSetErrorFunc)(std::ptr::null_mut(), keep_quiet);
    }
    let run_once = api.virEventRunDefaultImpl;
    std::thread::Builder::new().name("libvirt events".into()).spawn(move || {
        loop {
            // SAFETY: the event loop is registered, and only this thread runs it.
            if unsafe { run_once() } < 0 {
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    })?;
    Ok(api)
}

pub fn api() -> Result<&'static Api, String> {
    static API: Loaded<Api> = Loaded::new();
    API.get(load).map_err(|error| error.to_string())
}
