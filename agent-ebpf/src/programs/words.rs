//! A load waits for a dozen cycles or more if it spans several recent stores, so what is hashed is written whole.

use bytemuck::Pod;

#[inline(always)]
pub(crate) fn write_words<T: Pod, const WORDS: usize>(place: &mut T, value: T) {
    let (places, words) =
        (bytemuck::cast_mut::<_, [u64; WORDS]>(place), bytemuck::cast::<_, [u64; WORDS]>(value));
    // SAFETY: each pointer comes from a reference. Volatile, so that the compiler does not split the store.
    (0..WORDS).for_each(|index| unsafe { (&raw mut places[index]).write_volatile(words[index]) });
}
