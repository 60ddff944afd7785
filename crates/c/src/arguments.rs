//! Reading what C passes, and refusing what can be known to be wrong.

use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use brokerd_client::{Error, Result};
use brokerd_protocol::error;

/// No struct of options will ever be larger, so a larger size has not been set.
const MAX_OPTIONS_BYTES: usize = 1024;

/// Bytes that belong to something else.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct brokerd_bytes {
    /// The first of them.
    pub data: *const c_void,
    /// How many there are.
    pub size: usize,
}

impl brokerd_bytes {
    #[inline(always)]
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), size: bytes.len() }
    }
}

#[cold]
pub(crate) fn null(name: &str) -> Error {
    error!(Invalid, "`{name}` is NULL; it was not made, or has been sent, settled or moved")
}

/// Where a result is to be stored. It holds `empty` until then.
#[inline(always)]
pub(crate) fn result<'a, T>(place: Option<&'a mut T>, name: &str, empty: T) -> Result<&'a mut T> {
    let Some(place) = place else { return Err(nowhere(name)) };
    *place = empty;
    Ok(place)
}

#[cold]
fn nowhere(name: &str) -> Error {
    error!(Invalid, "`{name}` is NULL; pass the address at which to store it")
}

/// # Safety
/// `pointer` is null, or a string that ends in NUL and lasts for `'a`.
pub(crate) unsafe fn optional_text<'a>(
    pointer: *const c_char,
    name: &str,
) -> Result<Option<&'a str>> {
    // SAFETY: it is not null, and the caller promises the rest.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    let refuse = |text| error!(Invalid, "`{name}` is {text:?}, which is not UTF-8; convert it");
    text.map(|text| text.to_str().map_err(|_| refuse(text))).transpose()
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(pointer, name) }?.ok_or_else(|| null(name))
}

/// Text for people, which may quote any bytes. Null is none.
///
/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn prose(pointer: *const c_char) -> Option<String> {
    // SAFETY: it is not null, and the caller promises the rest.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

#[inline(always)]
fn check_list<T>(first: *const T, count: usize, name: &str) -> Result<()> {
    if first.is_null() {
        Err(null(name))
    } else if count > isize::MAX as usize / size_of::<T>() || !first.is_aligned() {
        Err(no_list(first.addr(), count, name))
    } else {
        Ok(())
    }
}

#[cold]
fn no_list(address: usize, count: usize, name: &str) -> Error {
    error!(Invalid, "`{name}` cannot have {count} elements at {address:#x}; check both")
}

/// # Safety
/// `first` is null, or has `count` elements that last for `'a`.
#[inline(always)]
pub(crate) unsafe fn list<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_list(first, count, name)?;
    // SAFETY: that has checked the address and the length, and the caller promises the rest.
    Ok(unsafe { slice::from_raw_parts(first, count) })
}

/// Places for a batch of handles, which are all set to null.
///
/// # Safety
/// `first` is null, or has room for `count` elements, which nothing else uses during `'a`.
pub(crate) unsafe fn places<'a, T>(
    first: *mut *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [*mut T]> {
    if count == 0 {
        return Err(error!(Invalid, "`count` is 0; ask for at least one"));
    }
    check_list(first, count, name)?;
    // SAFETY: that has checked the address and the length, and the caller promises the rest.
    unsafe {
        first.write_bytes(0, count);
        Ok(slice::from_raw_parts_mut(first, count))
    }
}

/// Reads a struct of options, which may be that of an older or a newer header.
///
/// A field that the caller lacks is zero. One that this library lacks must be.
///
/// # Safety
/// `T` begins with its `struct_size`, has no padding, and is valid with any bytes. `pointer` is
/// null, or has as many bytes as it says.
pub(crate) unsafe fn options<T>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: any bytes are a valid `T`.
    let mut options: T = unsafe { std::mem::zeroed() };
    if pointer.is_null() {
        return Ok(options);
    }
    // SAFETY: every version begins with its size.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    if !(1..=MAX_OPTIONS_BYTES).contains(&size) || size % size_of::<usize>() != 0 {
        return Err(error!(
            Invalid,
            "`{name}.struct_size` is {size}; set it to the struct's sizeof"
        ));
    }
    // SAFETY: the caller has that many bytes.
    let bytes = unsafe { slice::from_raw_parts(pointer.cast::<u8>(), size) };
    let (known, unknown) = bytes.split_at(size.min(size_of::<T>()));
    if unknown.iter().any(|&byte| byte != 0) {
        let version = env!("CARGO_PKG_VERSION");
        return Err(error!(
            Invalid,
            "`{name}` sets a field that libbrokerd {version} does not have; upgrade the library"
        ));
    }
    // SAFETY: `known` is no longer than a `T`, which is valid with any bytes.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut options).cast(), known.len()) };
    Ok(options)
}

/// An option of which zero means the default.
pub(crate) fn if_set<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// The error of a field that is none of its constants.
pub(crate) fn no_choice(name: &str, value: u64, prefix: &str) -> Error {
    error!(Invalid, "`{name}` is {value}; choose one of the constants {prefix}_*")
}
