//! The functions of libvirt that are used. They are loaded at run time, as a host may lack them.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use libloading::Library;

pub type Connect = *mut c_void;
pub type Dom = *mut c_void;
pub type FreeCallback = unsafe extern "C" fn(*mut c_void);

macro_rules! api {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn resolve(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of libvirt's headers, which it never changes.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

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
    virDomainGetUUID(Dom, *mut u8) -> c_int;
    virDomainGetState(Dom, *mut c_int, *mut c_int, c_uint) -> c_int;
    virDomainGetXMLDesc(Dom, c_uint) -> *mut c_char;
    virDomainQemuMonitorCommand(Dom, *const c_char, *mut *mut c_char, c_uint) -> c_int;
}

/// Errors are returned, so libvirt need not print them too.
extern "C" fn keep_quiet(_: *mut c_void, _: *mut c_void) {}

fn load() -> Result<Api, Box<dyn std::error::Error>> {
    // SAFETY: these libraries run no initialiser with a precondition. This one needs libvirt.so.0,
    // whose symbols are found through it.
    let library = unsafe { Library::new("libvirt-qemu.so.0") }?;
    let api = Api::resolve(Box::leak(Box::new(library)))?;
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

/// A failure is not remembered, as the library may be installed later.
pub fn api() -> Result<&'static Api, String> {
    static API: Mutex<Option<&'static Api>> = Mutex::new(None);
    let mut loaded = API.lock().unwrap_or_else(PoisonError::into_inner);
    match *loaded {
        Some(api) => Ok(api),
        None => Ok(loaded.insert(Box::leak(Box::new(load().map_err(|error| error.to_string())?)))),
    }
}
