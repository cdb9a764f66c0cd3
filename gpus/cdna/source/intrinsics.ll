; Instructions that Triton has no operation for. Only gfx950 has the conversions.
;
; Inline assembly would hide them from LLVM, which then could neither schedule them nor insert the
; wait states that the hardware needs between a conversion and a matrix instruction.

target triple = "amdgcn-amd-amdhsa"

; Emits nothing: the scheduler moves no instruction across it.
define i32 @intrinsics_keep_order() alwaysinline {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}

; v_pk_max_u16
define i32 @intrinsics_max_halves(i32 %a, i32 %b) alwaysinline {
  %x = bitcast i32 %a to <2 x i16>
  %y = bitcast i32 %b to <2 x i16>
  %max = call <2 x i16> @llvm.umax.v2i16(<2 x i16> %x, <2 x i16> %y)
  %word = bitcast <2 x i16> %max to i32
  ret i32 %word
}

; Emits nothing.
define i32 @intrinsics_opaque(i32 %word) alwaysinline {
  %same = call i32 asm "", "=v,0"(i32 %word) nounwind memory(none)
  ret i32 %same
}

; Four pairs of floats, divided by the power of two in %scale, as eight e2m1 codes. Each conversion
; fills one byte of the word and keeps the others.
;
; The hardware needs a wait state between two conversions into one register (CDNA4 ISA guide, 7.3).
; LLVM leaves it out after a write to the lowest part, but adds it after any inline assembly, so the
; first result passes through @intrinsics_opaque. The build checks the outcome.
define i32 @intrinsics_fp4_from_bf16(i32 %p0, i32 %p1, i32 %p2, i32 %p3, float %scale) alwaysinline {
  %v0 = bitcast i32 %p0 to <2 x bfloat>
  %v1 = bitcast i32 %p1 to <2 x bfloat>
  %v2 = bitcast i32 %p2 to <2 x bfloat>
  %v3 = bitcast i32 %p3 to <2 x bfloat>
  %first = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 poison, <2 x bfloat> %v0, float %scale, i32 0)
  %w0 = call i32 @intrinsics_opaque(i32 %first)
  %w1 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w0, <2 x bfloat> %v1, float %scale, i32 1)
  %w2 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w1, <2 x bfloat> %v2, float %scale, i32 2)
  %w3 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w2, <2 x bfloat> %v3, float %scale, i32 3)
  ret i32 %w3
}

define i32 @intrinsics_fp4_from_fp16(i32 %p0, i32 %p1, i32 %p2, i32 %p3, float %scale) alwaysinline {
  %v0 = bitcast i32 %p0 to <2 x half>
  %v1 = bitcast i32 %p1 to <2 x half>
  %v2 = bitcast i32 %p2 to <2 x half>
  %v3 = bitcast i32 %p3 to <2 x half>
  %first = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 poison, <2 x half> %v0, float %scale, i32 0)
  %w0 = call i32 @intrinsics_opaque(i32 %first)
  %w1 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %w0, <2 x half> %v1, float %scale, i32 1)
  %w2 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %w1, <2 x half> %v2, float %scale, i32 2)
  %w3 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %w2, <2 x half> %v3, float %scale, i32 3)
  ret i32 %w3
}

define i32 @intrinsics_fp4_from_fp32(i64 %p0, i64 %p1, i64 %p2, i64 %p3, float %scale) alwaysinline {
  %v0 = bitcast i64 %p0 to <2 x float>
  %v1 = bitcast i64 %p1 to <2 x float>
  %v2 = bitcast i64 %p2 to <2 x float>
  %v3 = bitcast i64 %p3 to <2 x float>
  %x0 = extractelement <2 x float> %v0, i32 0
  %y0 = extractelement <2 x float> %v0, i32 1
  %first = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f32(i32 poison, float %x0, float %y0, float %scale, i32 0)
  %w0 = call i32 @intrinsics_opaque(i32 %first)
  %x1 = extractelement <2 x float> %v1, i32 0
  %y1 = extractelement <2 x float> %v1, i32 1
  %w1 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f32(i32 %w0, float %x1, float %y1, float %scale, i32 1)
  %x2 = extractelement <2 x float> %v2, i32 0
  %y2 = extractelement <2 x float> %v2, i32 1
  %w2 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f32(i32 %w1, float %x2, float %y2, float %scale, i32 2)
  %x3 = extractelement <2 x float> %v3, i32 0
  %y3 = extractelement <2 x float> %v3, i32 1
  %w3 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f32(i32 %w2, float %x3, float %y3, float %scale, i32 3)
  ret i32 %w3
}

; Two pairs as four e4m3 codes, in the same way. Each conversion fills half of the word.
define i32 @intrinsics_fp8_from_bf16(i32 %p0, i32 %p1, float %scale) alwaysinline {
  %v0 = bitcast i32 %p0 to <2 x bfloat>
  %v1 = bitcast i32 %p1 to <2 x bfloat>
  %first = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.bf16(<2 x i16> poison, <2 x bfloat> %v0, float %scale, i1 false)
  %w0 = call <2 x i16> asm "", "=v,0"(<2 x i16> %first) nounwind memory(none)
  %w1 = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.bf16(<2 x i16> %w0, <2 x bfloat> %v1, float %scale, i1 true)
  %word = bitcast <2 x i16> %w1 to i32
  ret i32 %word
}

define i32 @intrinsics_fp8_from_fp16(i32 %p0, i32 %p1, float %scale) alwaysinline {
  %v0 = bitcast i32 %p0 to <2 x half>
  %v1 = bitcast i32 %p1 to <2 x half>
  %first = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.f16(<2 x i16> poison, <2 x half> %v0, float %scale, i1 false)
  %w0 = call <2 x i16> asm "", "=v,0"(<2 x i16> %first) nounwind memory(none)
  %w1 = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.f16(<2 x i16> %w0, <2 x half> %v1, float %scale, i1 true)
  %word = bitcast <2 x i16> %w1 to i32
  ret i32 %word
}

define i32 @intrinsics_fp8_from_fp32(i64 %p0, i64 %p1, float %scale) alwaysinline {
  %v0 = bitcast i64 %p0 to <2 x float>
  %x0 = extractelement <2 x float> %v0, i32 0
  %y0 = extractelement <2 x float> %v0, i32 1
  %v1 = bitcast i64 %p1 to <2 x float>
  %x1 = extractelement <2 x float> %v1, i32 0
  %y1 = extractelement <2 x float> %v1, i32 1
  %first = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.f32(<2 x i16> poison, float %x0, float %y0, float %scale, i1 false)
  %w0 = call <2 x i16> asm "", "=v,0"(<2 x i16> %first) nounwind memory(none)
  %w1 = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.f32(<2 x i16> %w0, float %x1, float %y1, float %scale, i1 true)
  %word = bitcast <2 x i16> %w1 to i32
  ret i32 %word
}

; The two e2m1 codes in one byte of %word, times the power of two in %scale. The instruction takes
; the byte as an immediate: %byte is a constant, so three of these four disappear.
define i32 @intrinsics_bf16_from_fp4(i32 %word, float %scale, i32 %byte) alwaysinline {
  %b0 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 0)
  %b1 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 1)
  %b2 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 2)
  %b3 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 3)
  %odd = trunc i32 %byte to i1
  %upper = icmp ugt i32 %byte, 1
  %low = select i1 %odd, <2 x bfloat> %b1, <2 x bfloat> %b0
  %high = select i1 %odd, <2 x bfloat> %b3, <2 x bfloat> %b2
  %pair = select i1 %upper, <2 x bfloat> %high, <2 x bfloat> %low
  %bits = bitcast <2 x bfloat> %pair to i32
  ret i32 %bits
}

; v_perm_b32
define i32 @intrinsics_permute(i32 %high, i32 %low, i32 %selectors) alwaysinline {
  %word = call i32 @llvm.amdgcn.perm(i32 %high, i32 %low, i32 %selectors)
  ret i32 %word
}

; v_exp_f32 and v_rcp_f32 alone. Triton's own operations surround them with care for subnormals.
define i32 @intrinsics_exp2(float %x) alwaysinline {
  %y = call float @llvm.amdgcn.exp2.f32(float %x)
  %bits = bitcast float %y to i32
  ret i32 %bits
}

define i32 @intrinsics_reciprocal(float %x) alwaysinline {
  %y = call float @llvm.amdgcn.rcp.f32(float %x)
  %bits = bitcast float %y to i32
  ret i32 %bits
}
