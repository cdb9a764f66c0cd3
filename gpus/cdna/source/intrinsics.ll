; gfx950 instructions that Triton has no operation for, linked into every kernel.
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
define i32 @intrinsics_pack_bf16(i32 %p0, i32 %p1, i32 %p2, i32 %p3, float %scale) alwaysinline {
  %v0 = bitcast i32 %p0 to <2 x bfloat>
  %v1 = bitcast i32 %p1 to <2 x bfloat>
  %v2 = bitcast i32 %p2 to <2 x bfloat>
  %v3 = bitcast i32 %p3 to <2 x bfloat>
  %w0 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 poison, <2 x bfloat> %v0, float %scale, i32 0)
  %w1 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w0, <2 x bfloat> %v1, float %scale, i32 1)
  %w2 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w1, <2 x bfloat> %v2, float %scale, i32 2)
  %w3 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w2, <2 x bfloat> %v3, float %scale, i32 3)
  ret i32 %w3
}

define i32 @intrinsics_pack_fp16(i32 %p0, i32 %p1, i32 %p2, i32 %p3, float %scale) alwaysinline {
  %v0 = bitcast i32 %p0 to <2 x half>
  %v1 = bitcast i32 %p1 to <2 x half>
  %v2 = bitcast i32 %p2 to <2 x half>
  %v3 = bitcast i32 %p3 to <2 x half>
  %w0 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 poison, <2 x half> %v0, float %scale, i32 0)
  %w1 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %w0, <2 x half> %v1, float %scale, i32 1)
  %w2 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %w1, <2 x half> %v2, float %scale, i32 2)
  %w3 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f16(i32 %w2, <2 x half> %v3, float %scale, i32 3)
  ret i32 %w3
}

define i32 @intrinsics_pack_fp32(i64 %p0, i64 %p1, i64 %p2, i64 %p3, float %scale) alwaysinline {
  %v0 = bitcast i64 %p0 to <2 x float>
  %v1 = bitcast i64 %p1 to <2 x float>
  %v2 = bitcast i64 %p2 to <2 x float>
  %v3 = bitcast i64 %p3 to <2 x float>
  %x0 = extractelement <2 x float> %v0, i32 0
  %y0 = extractelement <2 x float> %v0, i32 1
  %w0 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.f32(i32 poison, float %x0, float %y0, float %scale, i32 0)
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
