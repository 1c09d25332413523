//! Libraries that are loaded at run time, as a host may lack them.

/// Declares `Api`, with a pointer to each of these C functions.
#[macro_export]
macro_rules! api {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            /// The functions may also be in a library that this one needs. It is never unloaded.
            fn open(name: &str) -> Result<Self, String> {
                let explain = |error: libloading::Error| match std::error::Error::source(&error) {
                    Some(cause) => cause.to_string(),
                    None => error.to_string(),
                };
                // SAFETY: none of these libraries runs an initialiser with a precondition, and the
                // signatures are those of their headers.
                unsafe {
                    let library = libloading::Library::new(name).map_err(explain)?;
                    let api = Self { $($name: *library.get(stringify!($name)).map_err(explain)?,)* };
                    std::mem::forget(library);
                    Ok(api)
                }
            }
        }
    };
}

use parking_lot::Mutex;

#[derive(Default)]
pub struct Loaded<T: 'static>(Mutex<Option<&'static T>>);

impl<T> Loaded<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// A failure is not remembered, as the library may be installed later.
    pub fn get<E>(&self, load: impl FnOnce() -> Result<T, E>) -> Result<&'static T, E> {
        let mut loaded = self.0.lock();
        match *loaded {
            Some(it) => Ok(it),
            None => Ok(loaded.insert(Box::leak(Box::new(load()?)))),
        }
    }
}
